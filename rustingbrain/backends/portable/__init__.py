"""Every kernel in plain array code, run by NumPy or by CuPy: the specification, and the oracle of the parity tests."""

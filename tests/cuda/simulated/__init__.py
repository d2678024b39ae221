"""A GPU made of NumPy, on which the whole CUDA backend runs unchanged, `device.py` included.

It stands in for CuPy, cuBLAS and the Triton compiler, and is stricter than a card: see each module for how.
"""

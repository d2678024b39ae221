"""Train and run transformer language models on a CPU or an NVIDIA GPU."""

__version__ = "0.1.0"

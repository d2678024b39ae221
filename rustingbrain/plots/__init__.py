"""Pictures. They need the `plots` extra."""

from .benchmarks import benchmarks

__all__ = ["benchmarks"]

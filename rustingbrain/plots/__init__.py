"""Pictures, as Matplotlib figures. They need the `plots` extra."""

from .benchmarks import benchmarks
from .canvas import panels
from .network import decision_boundary, fitted_curve, hidden_view
from .overview import overview
from .runs import is_run, runs
from .training import confusion_matrix, loss_surface, losses

__all__ = [
    "benchmarks",
    "confusion_matrix",
    "decision_boundary",
    "fitted_curve",
    "hidden_view",
    "is_run",
    "loss_surface",
    "losses",
    "overview",
    "panels",
    "runs",
]

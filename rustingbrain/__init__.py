"""Train and run dense networks and transformer language models on a CPU or an NVIDIA GPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Each public name loads its module when first used, so that importing the package, and `--help`, are instant.
_MODULES = ("nn", "ops", "plots")
_HOMES = {
    "Backend": "backends",
    "BackendUnavailableError": "backends",
    "get_backend": "backends",
    "value_and_grad": "nn.gradients",
    "LmConfig": "models.config",
    "RopeScaling": "models.config",
    "Tokenizer": "data.tokenizer",
    "Adam": "training.optimizers",
    "AdamW": "training.optimizers",
    "Muon": "training.optimizers",
    "Optimizer": "training.optimizers",
    "SGD": "training.optimizers",
    "WarmupCosine": "training.schedules",
    "WarmupStableDecay": "training.schedules",
    "Trainer": "training.trainer",
    "World": "training.distributed",
    "DivergedError": "runs.step_loop",
    "TransformerLm": "api.lm",
    "Conversation": "inference.conversation",
    "Network": "api.network",
    "split": "data.split",
    "load": "loading",
    "train": "api.jobs",
    "finetune": "api.jobs",
    "plan": "api.jobs",
    "check": "diagnostics.parity",
    "info": "diagnostics.machine",
    "bench": "diagnostics.suite",
    "compare_benchmarks": "diagnostics.comparison",
}
__all__ = [*_MODULES, *_HOMES]

# These need an extra, so a star import leaves them out.
_HOMES |= {
    "TableModel": "tables.model",
    "fit_table": "tables.fit",
    "NetworkClassifier": "api.estimators",
    "NetworkRegressor": "api.estimators",
}

if TYPE_CHECKING:
    from . import nn as nn
    from . import ops as ops
    from . import plots as plots
    from .api.estimators import NetworkClassifier as NetworkClassifier
    from .api.estimators import NetworkRegressor as NetworkRegressor
    from .api.jobs import finetune as finetune
    from .api.jobs import plan as plan
    from .api.jobs import train as train
    from .api.lm import TransformerLm as TransformerLm
    from .api.network import Network as Network
    from .backends import Backend as Backend
    from .backends import BackendUnavailableError as BackendUnavailableError
    from .backends import get_backend as get_backend
    from .data.split import split as split
    from .data.tokenizer import Tokenizer as Tokenizer
    from .diagnostics.comparison import compare_benchmarks as compare_benchmarks
    from .diagnostics.machine import info as info
    from .diagnostics.parity import check as check
    from .diagnostics.suite import bench as bench
    from .inference.conversation import Conversation as Conversation
    from .loading import load as load
    from .models.config import LmConfig as LmConfig
    from .models.config import RopeScaling as RopeScaling
    from .nn.gradients import value_and_grad as value_and_grad
    from .runs.step_loop import DivergedError as DivergedError
    from .tables.fit import fit_table as fit_table
    from .tables.model import TableModel as TableModel
    from .training.distributed import World as World
    from .training.optimizers import SGD as SGD
    from .training.optimizers import Adam as Adam
    from .training.optimizers import AdamW as AdamW
    from .training.optimizers import Muon as Muon
    from .training.optimizers import Optimizer as Optimizer
    from .training.schedules import WarmupCosine as WarmupCosine
    from .training.schedules import WarmupStableDecay as WarmupStableDecay
    from .training.trainer import Trainer as Trainer


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return [*_MODULES, *_HOMES]

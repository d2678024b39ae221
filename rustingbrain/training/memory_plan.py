"""Counts a run's memory before its first step, and picks the micro-batch and the recomputation that fit."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ..backends import Backend
from ..backends.footprint import Shape
from ..backends.operands import DType, accumulation_dtype
from ..models.transformer import BATCH_ROWS, Layers
from ..nn import Model, Parameter
from ..nn.float8 import takes_float8
from .distributed import World
from .optimizers import Optimizer
from .updater import optimizer_bytes

HEADROOM = 0.95
"""A plan takes at most this share of what is available."""


def size(n_bytes: float) -> str:
    return f"{n_bytes / 2**30:,.1f} GiB" if n_bytes >= 10 * 2**30 else f"{n_bytes / 2**20:,.0f} MiB"


@dataclass(frozen=True)
class StepSettings:
    """What decides a step's memory, besides the model. None leaves a choice to the plan."""

    batch_size: int
    seq_len: int
    optimizer: Optimizer
    moments: str = "float32"
    micro_batch_size: int | None = None
    recompute: int | None = None
    float8: bool = False


@dataclass(frozen=True)
class MemoryPlan:
    """For one process."""

    micro_batch_size: int
    recompute: int
    """So many blocks run again in the backward."""
    parts: dict[str, int]
    """Bytes, by what they hold."""
    available: int

    @property
    def peak(self) -> int:
        return sum(self.parts.values())

    def summary(self) -> str:
        recomputed = f", {self.recompute} blocks recomputed" * bool(self.recompute)
        return (
            f"Memory {size(self.peak)} of {size(self.available)}: micro-batches of {self.micro_batch_size}{recomputed}"
        )

    def itemised(self) -> str:
        return ", ".join(f"{name} {size(n_bytes)}" for name, n_bytes in self.parts.items())


def plan_memory(
    model: Layers, backend: Backend, dtype: DType, settings: StepSettings, world: World, most: int | None = None
) -> MemoryPlan:
    """The fastest plan that fits, with micro-batches of at `most` so many sequences, or a MemoryError.

    `model` need not be built. Activations are counted for the standard block.
    """
    count, footprint = _Count(model, backend, dtype, settings, world), backend.footprint
    built = count.fixed["weights"] if isinstance(model, Model) else 0
    free, held = footprint.free(world.local_size), footprint.held()
    runtime, available = max(footprint.runtime, held - built), min(world.gather_all(free + held))
    for micro_batch_size, recompute in _choices(count, backend, settings, most):
        parts = count.fixed | count.of_step(micro_batch_size, recompute) | {"runtime": runtime}
        plan = MemoryPlan(micro_batch_size, recompute, parts, available)
        if plan.peak <= HEADROOM * available:
            return plan
    cures = ["a smaller model or --seq-len", "more processes, which share the optimiser's state"]
    cures += ["--moments bfloat16"] * (settings.moments != "bfloat16")
    cures += ["leaving --micro-batch-size and --recompute to the plan"] * (
        settings.micro_batch_size is not None or settings.recompute is not None
    )
    raise MemoryError(
        f"Training {model.n_parameters:,} parameters needs {size(plan.peak)}, and {size(HEADROOM * available)} can be "
        f"had, with micro-batches of {plan.micro_batch_size} and {plan.recompute} blocks recomputed: "
        f"{plan.itemised()}. Try {'; or '.join(cures)}."
    )


def _choices(count: "_Count", backend: Backend, settings: StepSettings, most: int | None) -> Iterator[tuple[int, int]]:
    """The fastest first. Small micro-batches cost less than recomputation until the device runs short of work."""
    share, n_layers, efficient = count.share, count.config.n_layers, backend.micro_batch_tokens // count.seq_len
    limit = min(share, max(1, efficient), most or share)
    sizes = sorted({math.ceil(share / math.ceil(share / size)) for size in range(1, limit + 1)}, reverse=True)
    if settings.micro_batch_size:
        sizes = [min(settings.micro_batch_size, share)]
    depths = range(n_layers + 1) if settings.recompute is None else [min(settings.recompute, n_layers)]
    large = [size for size in sizes if size >= efficient / 4] or sizes[:1]
    yield from ((size, depths[0]) for size in large)
    yield from ((size, depth) for size in sizes[len(large) - 1 :] for depth in depths)


class _Count:
    """Allocators reuse a block only for an array of about its size, so temporaries of different shapes add up."""

    def __init__(self, model: Layers, backend: Backend, dtype: DType, settings: StepSettings, world: World) -> None:
        self.config, self.backend, self.dtype, self.seq_len = model.config, backend, dtype, settings.seq_len
        self.share = math.ceil(settings.batch_size / world.size)
        parameters, wide, self.head = model.parameters().values(), accumulation_dtype(dtype), model.head.weight
        self.stored = {p: wide if p.trainable or not isinstance(model, Model) else p.value.dtype for p in parameters}
        self.matrices = [p for p in parameters if p.is_matrix and p not in (model.embedding.weight, self.head)]
        trainable, optimizer = [p for p in parameters if p.trainable], settings.optimizer
        copies = sum(backend.footprint.rounded(p.shape, dtype) for p in parameters if self.stored[p] == wide)
        if settings.float8 or getattr(model, "float8", False):  # 8-bit codes, and their transpose
            copies += sum(2 * p.size for p in parameters if takes_float8(p))
        self.fixed = {
            "weights": sum(p.size * self.stored[p].itemsize for p in parameters) + copies,
            "gradients": sum(p.size for p in trainable) * wide.itemsize,
            "optimiser": optimizer_bytes(trainable, optimizer, settings.moments, dtype, world.size, backend),
        }

    def of_step(self, micro_batch_size: int, recompute: int) -> dict[str, int]:
        config, rows = self.config, micro_batch_size * self.seq_len
        blocks = [self._kept(layer, rows) for layer in range(config.n_layers)]
        stream = rows * config.d_model * self.dtype.itemsize
        # A recomputed block keeps its two inputs. Its backward comes when later blocks have given up what they kept.
        activations = max(sum(blocks[recompute:]), *blocks) + 2 * stream * (recompute + 1)
        directions = 2 if micro_batch_size < self.share else recompute / config.n_layers
        scratch = self._scratch(rows, backward=True) + round(directions * self._forms(self.matrices, rows, True))
        validated = max(1, BATCH_ROWS // self.seq_len) * self.seq_len
        validation = self._scratch(validated, backward=False) + self._forms(self.matrices, validated, False)
        return {"activations": activations, "scratch": scratch, "validation": validation}

    def _ffn(self, layer: int, rows: int) -> tuple[int, int]:
        """The rows and the width of a layer's hidden activations."""
        config = self.config
        if config.has_experts(layer):
            return rows * config.experts_per_token, config.expert_hidden
        return rows, config.hidden

    def _kept(self, layer: int, rows: int) -> int:
        """What a block holds for its backward."""
        config, heads, (slots, hidden) = self.config, self.config.heads, self._ffn(layer, rows)
        cheap = [(rows, config.d_model), (rows, config.d_model), (slots, hidden)]
        elements = sum(math.prod(shape) for shape in cheap if not self.backend.footprint.remakes(shape, self.dtype))
        elements += rows * (2 * config.d_model + heads.width + heads.q_width) + 2 * slots * hidden
        elements += rows * (heads.q_width + heads.kv_width) * config.qk_norm
        return elements * self.dtype.itemsize + 4 * rows * (heads.n_heads + 2 + config.n_experts)

    def _rows(self, matrix: Shape, rows: int) -> int:
        return rows * self.config.experts_per_token if len(matrix) == 3 else rows

    def _forms(self, matrices: list[Parameter], rows: int, in_step: bool) -> int:
        form = self.backend.footprint.form
        return sum(form(p.shape, self._rows(p.shape, rows), self.dtype, self.stored[p], in_step) for p in matrices)

    def _scratch(self, rows: int, backward: bool) -> int:
        config, heads, footprint, dtype = self.config, self.config.heads, self.backend.footprint, self.dtype
        elements = rows * (3 * config.d_model + heads.width + heads.q_width)
        for slots, hidden in (ffns := {self._ffn(layer, rows) for layer in range(config.n_layers)}):
            elements += slots * (3 * hidden + config.d_model * (slots > rows))
        shapes = {matrix.shape for matrix in self.matrices}
        products = sum(footprint.matmul(shape, self._rows(shape, rows), dtype, backward) for shape in shapes)
        head = config.vocab_size, config.d_model
        n_chunks = math.ceil(rows * config.vocab_size * dtype.itemsize / self.backend.logits_bytes)
        chunk = math.ceil(rows / n_chunks)
        logits = chunk * config.vocab_size * dtype.itemsize
        loss = logits + footprint.matmul(head, chunk, dtype, backward)
        loss += self._forms([self.head], chunk, backward) * (backward and n_chunks > 1)
        # The gradient of gate and up, and its packed copy, may lie where the logits and theirs did.
        widest = max(2 * slots * hidden for slots, hidden in ffns) * dtype.itemsize
        borrowed = 2 * widest * (backward and footprint.borrows(widest, logits))
        return elements * dtype.itemsize + products + loss - borrowed

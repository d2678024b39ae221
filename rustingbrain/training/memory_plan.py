"""Counts a run's memory before its first step, and picks the micro-batch, recomputation and storage that fit."""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ..backends import Backend
from ..backends.footprint import Shape
from ..backends.operands import BFLOAT16, DType, accumulation_dtype
from ..models.transformer import BATCH_ROWS, Layers
from ..nn import Model, Parameter
from ..nn.float8 import takes_float8
from .distributed import World
from .flat_buffers import Layout, Span
from .optimizers import Muon, Optimizer
from .stages import buffer_sizes, can_be_narrow, distinct, stage_units
from .updater import moment_dtype

HEADROOM = 0.95
"""A plan takes at most this share of what is available."""
PROCESS_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256)
"""Those that a refusal tries."""
CHOICES = ("micro_batch_size", "recompute", "moments", "state", "shard")


def size(n_bytes: float) -> str:
    return f"{n_bytes / 2**30:,.1f} GiB" if n_bytes >= 10 * 2**30 else f"{n_bytes / 2**20:,.0f} MiB"


@dataclass(frozen=True)
class StepSettings:
    """What decides a step's memory, besides the model. None leaves a choice to the plan."""

    batch_size: int
    seq_len: int
    optimizer: Optimizer
    moments: str | None = None
    micro_batch_size: int | None = None
    recompute: int | None = None
    float8: bool = False
    state: str | None = None
    shard: bool | None = None


@dataclass(frozen=True)
class MemoryPlan:
    """For one process."""

    micro_batch_size: int
    recompute: int
    """So many blocks run again in the backward."""
    parts: dict[str, int]
    """Bytes, by what they hold."""
    available: int
    state: str = "float32"
    shard: bool = False

    @property
    def peak(self) -> int:
        return sum(self.parts.values())

    def summary(self) -> str:
        choices = [f"micro-batches of {self.micro_batch_size}"]
        choices += [f"{self.recompute} blocks recomputed"] if self.recompute else []
        choices += ["sharded (--shard)"] if self.shard else []
        choices += ["16-bit state (--state bfloat16)"] if self.state == "bfloat16" else []
        return f"Memory {size(self.peak)} of {size(self.available)}: {', '.join(choices)}"

    @property
    def fits(self) -> bool:
        return self.peak <= HEADROOM * self.available

    def itemised(self) -> str:
        return ", ".join(f"{name} {size(n_bytes)}" for name, n_bytes in self.parts.items())


def plan_memory(
    model: Layers, backend: Backend, dtype: DType, settings: StepSettings, world: World, most: int | None = None
) -> MemoryPlan:
    """The fastest plan that fits, with micro-batches of at `most` so many sequences, or a MemoryError.

    `model` need not be built. Activations are counted for the standard block.
    """
    footprint = backend.footprint
    built = sum(p.weight.nbytes for p in model.parameters().values()) if isinstance(model, Model) else 0
    free, held = footprint.free(world.local_size), footprint.held()
    runtime, available = max(footprint.runtime, held - built), min(world.gather_all(free + held))
    runtime = max(world.gather_all(runtime))  # all must choose alike

    def best(n_processes: int) -> MemoryPlan:
        """Or else the smallest."""
        for stored in _ways_to_store(settings, backend, dtype, n_processes):
            count = _Count(model, backend, dtype, stored, n_processes)
            for rows, depth in _choices(count, backend, stored, most):
                parts = count.fixed | count.of_step(rows, depth) | {"runtime": runtime}
                if (plan := MemoryPlan(rows, depth, parts, available, str(stored.state), bool(stored.shard))).fits:
                    return plan
        return plan

    if (plan := best(world.size)).fits:
        return plan
    cures = ["a smaller model or --seq-len"]
    least_bytes = 4 * sum(p.size for p in model.parameters().values() if p.trainable)  # in 16 bits, with gradients
    fewest = max(world.size + 1, least_bytes / max(available, 1))
    if enough := next((n for n in PROCESS_COUNTS if n >= fewest and best(n).fits), None):
        what = (
            "cards like this one" if backend.name in ("cuda", "cupy") else "processes that each have this much memory"
        )
        cures.insert(0, f"{enough} {what}, which would do")
    given = [name for name in CHOICES if getattr(settings, name) is not None]
    cures += [f"leaving {', '.join('--' + name.replace('_', '-') for name in given)} to the plan"] if given else []
    raise MemoryError(
        f"Training {model.n_parameters:,} parameters needs {size(plan.peak)}, and {size(HEADROOM * available)} can be "
        f"had, with {plan.summary().partition(': ')[2]}: {plan.itemised()}. Try {'; or '.join(cures)}."
    )


def _ways_to_store(settings: StepSettings, backend: Backend, dtype: DType, n_processes: int) -> list[StepSettings]:
    """Sharding comes before 16-bit state, because it leaves the result as it is."""
    possible = ["float32", "bfloat16"] if can_be_narrow(backend, dtype) else ["float32"]
    if settings.state not in (None, *possible):
        raise ValueError(f"--state bfloat16 needs --precision bfloat16 on this backend, not {dtype.name}.")
    states = [settings.state] if settings.state else possible
    shards = [False] if n_processes == 1 else [False, True] if settings.shard is None else [settings.shard]
    return [replace(settings, state=state, shard=shard) for state in states for shard in shards]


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

    def __init__(self, model: Layers, backend: Backend, dtype: DType, settings: StepSettings, n_processes: int) -> None:
        self.config, self.backend, self.dtype, self.seq_len = model.config, backend, dtype, settings.seq_len
        self.share, self.sharded = math.ceil(settings.batch_size / n_processes), bool(settings.shard)
        parameters, wide, self.head = model.parameters().values(), accumulation_dtype(dtype), model.head.weight
        self.matrices = [p for p in parameters if p.is_matrix and p not in (model.embedding.weight, self.head)]
        narrow, muon = settings.state == "bfloat16", isinstance(settings.optimizer, Muon)
        stages = stage_units(model, muon, n_processes) if narrow or self.sharded else []
        layouts = [unit.layout for unit in distinct(stages)]
        self.paged = {p for layout in layouts for p in layout.starts}
        flat = Layout((p for p in parameters if p not in self.paged), muon, n_processes)
        state = BFLOAT16 if narrow else wide

        self.stored, weights = dict.fromkeys(self.paged, state), 0
        for p in parameters:
            if not p.trainable and isinstance(model, Model):
                self.stored[p] = wide if p.weight.nbytes >= p.size * wide.itemsize else BFLOAT16
                weights += p.weight.nbytes
            elif p not in self.paged:
                self.stored[p] = wide
                weights += p.size * wide.itemsize + backend.footprint.rounded(p.shape, dtype)
        if settings.float8 or getattr(model, "float8", False):  # 8-bit codes, and their transpose
            weights += sum(2 * p.size for p in parameters if takes_float8(p))

        paged_spans = [span for layout in layouts for span in layout.spans]
        owned = [0] * n_processes
        for span in paged_spans:
            owned[span.owner] += span.stop - span.start
        own = max(owned)
        self.fixed = {
            "weights": weights + (own if self.sharded else sum(layout.size for layout in layouts)) * state.itemsize,
            "gradients": flat.size * wide.itemsize + own * state.itemsize,
            "optimiser": self._optimizer_bytes([*flat.spans, *paged_spans], settings, n_processes),
        }
        if layouts:
            n_gathered, n_wide = buffer_sizes(stages, narrow, self.sharded, n_processes > 1)
            self.fixed["buffers"] = n_gathered * min(state.itemsize, dtype.itemsize) + n_wide * wide.itemsize
        self.largest_saved = max((p.size for p in self.paged), default=0) * state.itemsize

    def _optimizer_bytes(self, spans: list[Span], settings: StepSettings, n_processes: int) -> int:
        """The moments and the update's scratch, in the process that needs the most."""
        itemsize = moment_dtype(settings.moments, str(settings.state), self.dtype).itemsize
        moments, largest, stacks = [0] * n_processes, [0] * n_processes, [set[Any]() for _ in range(n_processes)]
        for span in spans:
            n = span.stop - span.start
            moments[span.owner] += n * itemsize * len(settings.optimizer.moments(bool(span.matrices)))
            stacks[span.owner] |= {(len(starts), *shape) for shape, starts in span.stacks()}
            largest[span.owner] = max(largest[span.owner], n)
        scratch = (self.backend.update_bytes(n, shapes, self.dtype) for n, shapes in zip(largest, stacks, strict=True))
        return max(map(operator.add, moments, scratch))

    def of_step(self, micro_batch_size: int, recompute: int) -> dict[str, int]:
        config, rows = self.config, micro_batch_size * self.seq_len
        blocks = [self._kept(layer, rows) for layer in range(config.n_layers)]
        stream = rows * config.d_model * self.dtype.itemsize
        # A recomputed block keeps its two inputs. Its backward comes when later blocks have given up what they kept.
        activations = max(sum(blocks[recompute:]), *blocks) + 2 * stream * (recompute + 1)
        directions = 2 if micro_batch_size < self.share else recompute / config.n_layers
        scratch = self._scratch(rows, backward=True) + round(directions * self._forms(self.matrices, rows, True))
        validated = max(1, BATCH_ROWS // self.seq_len) * self.seq_len
        validated = min(validated, rows) if self.paged else validated
        validation = self._scratch(validated, backward=False) + self._forms(self.matrices, validated, False)
        if self.paged and self.backend.footprint.holds_host_copies:  # these take turns with the step
            beyond = max(0, max(validation, self.largest_saved) - activations - scratch)
            return {"activations": activations, "scratch": scratch + beyond}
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
        matrices = [p for p in matrices if p not in self.paged or (in_step and not self.sharded)]
        return sum(form(p.shape, self._rows(p.shape, rows), self.dtype, self.stored[p], in_step) for p in matrices)

    def _scratch(self, rows: int, backward: bool) -> int:
        config, heads, footprint, dtype = self.config, self.config.heads, self.backend.footprint, self.dtype
        elements = rows * (3 * config.d_model + heads.width + heads.q_width)
        for slots, hidden in (ffns := {self._ffn(layer, rows) for layer in range(config.n_layers)}):
            elements += slots * (3 * hidden + config.d_model * (slots > rows))
        shapes = {(matrix.shape, self.stored[matrix]) for matrix in self.matrices}
        products = sum(
            footprint.matmul(shape, self._rows(shape, rows), dtype, kind, backward) for shape, kind in shapes
        )
        head = config.vocab_size, config.d_model
        n_chunks = math.ceil(rows * config.vocab_size * dtype.itemsize / self.backend.logits_bytes)
        chunk = math.ceil(rows / n_chunks)
        logits = chunk * config.vocab_size * dtype.itemsize
        loss = logits + footprint.matmul(head, chunk, dtype, self.stored[self.head], backward)
        loss += self._forms([self.head], chunk, backward) * (backward and n_chunks > 1)
        # The gradient of gate and up, and its packed copy, may lie where the logits and theirs did.
        widest = max(2 * slots * hidden for slots, hidden in ffns) * dtype.itemsize
        borrowed = 2 * widest * (backward and footprint.borrows(widest, logits))
        return elements * dtype.itemsize + products + loss - borrowed

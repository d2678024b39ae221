"""The language model's architecture."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .. import nn
from ..backends import Backend
from ..backends.operands import IGNORED, Array, accumulation_dtype
from ..backends.signatures import first_out_of_range
from ..nn import Pass, Positions, Tensor, head, ops
from ..nn.attention import KvCache, rope_table
from ..nn.calls import checked_indices
from ..nn.layers import INIT_STD
from ..nn.module import WeightSource
from ..nn.paging import Pager
from ..nn.tensor import current_pass, lift
from . import packed
from .config import LmConfig

BATCH_ROWS = 4096
"""Tokens at a time without gradients: enough to keep a device busy, and little memory, since none are kept."""


class Block(nn.Module):
    """One decoder layer. A replacement takes the same arguments, here and when called."""

    replayable = True

    def __init__(self, config: LmConfig, layer: int) -> None:
        # Every branch adds to the residual stream, so each starts smaller in a deeper model.
        width, out_std = config.d_model, INIT_STD / math.sqrt(2 * config.n_layers)
        self.attention_norm = nn.RmsNorm(width, config.norm_eps)
        qk_norm_eps = config.norm_eps if config.qk_norm else None
        self.attention = nn.Attention(width, config.heads, config.qkv_bias, qk_norm_eps, out_std)
        self.ffn_norm = nn.RmsNorm(width, config.norm_eps)
        self.ffn: nn.SwiGlu | nn.MixtureOfExperts = nn.SwiGlu(width, config.hidden, out_std)
        if config.has_experts(layer):
            routing = config.experts_per_token, config.renormalises, config.balance_loss, config.router_z_loss
            self.ffn = nn.MixtureOfExperts(width, config.expert_hidden, config.n_experts, *routing, out_std)
        self.dropout = nn.Dropout(config.dropout)

    def __call__(self, residual: Tensor, branch: Tensor | None, positions: Positions) -> tuple[Tensor, Tensor]:
        # The previous branch arrives unadded, so that its addition fuses into this norm.
        residual, x = self.attention_norm(residual, branch)
        residual, x = self.ffn_norm(residual, self.dropout(self.attention(x, positions)))
        return residual, self.dropout(self.ffn(x) if isinstance(self.ffn, nn.SwiGlu) else self.ffn(x, positions))


BlockType = Callable[[LmConfig, int], Any]


def rope_inv_freq(config: LmConfig) -> np.ndarray:
    """[head_dim / 2]: by how many radians each pair of columns turns from one position to the next."""
    head_dim, scaling = config.heads.head_dim, config.rope_scaling
    inv_freq = config.rope_base ** (-np.arange(0, head_dim, 2) / head_dim)
    if scaling is not None:
        kept = np.zeros_like(inv_freq)
        if scaling.original_seq_len is not None:
            turns = scaling.original_seq_len * inv_freq / (2 * math.pi)
            kept = np.interp(turns, [scaling.low_frequency_factor, scaling.high_frequency_factor], [0, 1])
        inv_freq *= kept + (1 - kept) / scaling.factor
    return inv_freq


class Layers(nn.Module):
    """A transformer's parameters, which take no memory until they are on a backend."""

    def __init__(self, config: LmConfig, block: BlockType = Block) -> None:
        if not isinstance(config, LmConfig):
            raise ValueError(f"config must be an LmConfig, not {type(config).__name__}.")
        self.config, self.block = config, block
        self.embedding = nn.Embedding(config.vocab_size, config.d_model)
        self.dropout = nn.Dropout(config.dropout)
        self.layers = [block(config, layer) for layer in range(config.n_layers)]
        self.norm = nn.RmsNorm(config.d_model, config.norm_eps)
        self.head = self.embedding if config.tie_embeddings else nn.Dense(config.d_model, config.vocab_size)
        self.head.weight.hidden = False

    @property
    def n_active_parameters(self) -> int:
        """Without the experts that a token does not go to."""
        stacks = [parameter for parameter in self.parameters().values() if len(parameter.shape) == 3]
        return self.n_parameters - sum(p.size - p.size // p.shape[0] * self.config.experts_per_token for p in stacks)


class Transformer(Layers, nn.Model):
    """Token ids in, logits or losses out."""

    def __init__(
        self,
        config: LmConfig,
        backend: str | Backend = "auto",
        precision: str = "auto",
        seed: int = 0,
        *,
        block: BlockType = Block,
        threads: int | None = None,
        weights: WeightSource | None = None,
        quantize: str | None = None,
        lazy: bool = False,
    ) -> None:
        Layers.__init__(self, config, block)
        nn.Model.__init__(self, backend, precision, seed, threads, weights, quantize=quantize, lazy=lazy)
        self._rope_tables: dict[int, Array] = {}
        self._indices: dict[tuple[int, ...], Array] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Transformer":
        if self.has_absent_weights:
            self.gather_weights()
        twin = memo[id(self)] = object.__new__(type(self))
        with self.backend.active():  # copying an array is work on the device
            vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def hidden(self, run: Pass, ids: Array, positions: Positions) -> Tensor:
        """What the head sees, for flat ids."""
        if self.has_absent_weights and not (run.pager and run.pager.moves_weights):
            self.gather_weights()
        with run:
            residual, branch = self.dropout(run.stage(0, self.embedding, run, ids)), None
            for i, layer in enumerate(self.layers):
                block = partial(run.recomputed, layer) if i < run.recompute else layer
                residual, branch = run.stage(1 + i, block, residual, branch, positions)
        return self.norm(residual, branch)[1]

    def rope_table(self, length: int) -> Array:
        """A table of at least `length` rows. Tables are kept, because a recorded step holds their addresses."""
        rows = 1 << (length - 1).bit_length()
        if rows not in self._rope_tables:
            table = rope_table(rope_inv_freq(self.config), rows)
            self._rope_tables[rows] = self.backend.asarray(table, accumulation_dtype(self.dtype))
        return self._rope_tables[rows]

    def positions(self, ids: Array, targets: Array | None = None, cache: KvCache | None = None) -> Positions:
        """For whole sequences, ids [batch, seq]."""
        seq_len = ids.shape[1]
        if (indices := self._indices.get(ids.shape)) is None:
            indices = self.backend.xp.arange(ids.size, dtype=np.int32) % np.int32(seq_len)
            if targets is not None:  # kept like the tables, so that a step launches nothing to make them
                self._indices[ids.shape] = indices
        return Positions(seq_len, indices, self.rope_table(seq_len), targets, cache)

    def loss(self, run: Pass, inputs: Array, targets: Array, losses: Array) -> None:
        seq_len, targets = targets.shape[1], targets.ravel()
        if inputs.shape[1] == seq_len:
            hidden = self.hidden(run, inputs.ravel(), self.positions(inputs, targets))
        else:
            ids, indices, reach, scored = self.backend.split_packed(inputs, seq_len)
            run.packed = Positions(seq_len, indices, self.rope_table(seq_len), targets, reach=reach)
            hidden = self.hidden(run, ids, run.packed)
            losses.fill(0)
            hidden = ops.some_rows(hidden, scored)
            targets = self.backend.take_rows(targets, scored)
            losses = losses[: len(scored)]
        # The loss computes its gradient at once, so the head's forward is its backward too.
        pager, stage = run.pager or Pager(), 1 + len(self.layers)
        if run.training:
            pager.open_gradient(run, stage)
        else:
            pager.fetch(stage)
        if self.head.token_rows:
            head.token_rows_loss(hidden, self.head, targets, losses)
        else:
            ops.vocabulary_loss(hidden, self.head.weight, targets, losses)
        if run.training:
            pager.hand_back(run, stage)

    def head_logits(self, hidden: Array) -> Array:
        """Wide, and without a gradient."""
        return head.logits(self.backend, self.head, hidden, wide=True)

    def logits(self, ids: Any) -> Any:
        """NumPy float32 [batch, seq, vocab], for integer ids [batch, seq]. Inside a loss it is a Tensor."""
        return self._outputs(lambda hidden: head.logits_tensor(self.head, hidden), [self.config.vocab_size], ids)

    def hidden_states(self, ids: Any) -> Any:
        """What the head sees, after the last norm: NumPy [batch, seq, d_model]. Inside a loss it is a Tensor."""
        return self._outputs(lambda hidden: hidden, [self.config.d_model], ids)

    def logprobs(self, inputs: Any, targets: Any) -> Any:
        """Each target's log-probability, or 0 where it is -100: NumPy [batch, seq]. Inside a loss it is a Tensor.

        targets[:, i] is the token that follows inputs[:, i]. The logits are made a chunk at a time.
        """
        return self._outputs(lambda hidden, flat: 0 - head.token_losses(self.head, hidden, flat), [], inputs, targets)

    def _outputs(self, finish: Callable[..., Tensor], width: list[int], *ids: Any) -> Any:
        """finish(hidden, *flat targets), which has this `width` for each token, cut into sequences."""
        if (run := current_pass.get()) and run.only_shapes:
            run.n_tokens += ids[0].size if run.model is self else 0
            return lift(run, run.backend.zeros((*ids[0].shape, *width)))
        if run:
            return self._in_loss(run, finish, *ids)
        ids = self.check_batch(*ids) if len(ids) > 1 else (self.check_ids("ids", *ids),)
        (n, seq_len), backend = ids[0].shape, self.backend
        size, whole = max(1, BATCH_ROWS // seq_len), None
        with backend.active():
            for start in range(0, n, size):
                inputs, *targets = (backend.asarray(x[start : start + size]) for x in ids)
                hidden = self.hidden(Pass(backend, self.dtype), inputs.ravel(), self.positions(inputs))
                y = backend.hand_over(finish(hidden, *(x.ravel() for x in targets)).data)
                y = y.reshape(*inputs.shape, *y.shape[1:])
                if n <= size:
                    return y
                whole = np.empty((n, *y.shape[1:]), y.dtype) if whole is None else whole
                whole[start : start + size] = y
        return whole

    def _in_loss(self, outer: Pass, finish: Callable[..., Tensor], *ids: Any) -> Tensor:
        """A model that is not the one in training, such as a teacher, gives constants."""
        backend, vocab_size = outer.backend, self.config.vocab_size
        if outer.model is not self and self.backend.home != backend.home:
            raise ValueError(f"A model on {self.backend.home} cannot take part in a step on {backend.home}.")
        inputs = checked_indices(outer, "inputs", ids[0], vocab_size, ignorable=False)
        targets = [checked_indices(outer, "targets", x, vocab_size, ignorable=True) for x in ids[1:]]
        self._check_shape("inputs", inputs)
        if targets and inputs.shape != targets[0].shape:
            raise ValueError(f"inputs {inputs.shape} and targets {targets[0].shape} must have the same shape.")
        seq_len = inputs.shape[1]
        indices = backend.xp.arange(inputs.size, dtype=np.int32) % np.int32(seq_len)
        positions = Positions(seq_len, indices, self.rope_table(seq_len))
        if outer.model is self:
            run = outer
        else:
            run = Pass(backend, self.dtype)
            backend.retain(self, *(parameter.weight for parameter in self.parameters().values()))
            if not backend.capturing:
                self.backend.synchronize()  # its table of positions may still be on its way
        first_sequence = run.first_row
        run.first_row *= max(1, inputs.size // run.n_rows)
        hidden = self.hidden(run, inputs.ravel(), positions)
        y = run.stage(1 + len(self.layers), finish, hidden, *(x.ravel() for x in targets))
        run.first_row = first_sequence
        return (y if run is outer else lift(outer, y.data)).reshape(*inputs.shape, *y.shape[1:])

    def check_batch(self, inputs: Any, targets: Any) -> tuple[np.ndarray, np.ndarray]:
        if isinstance(inputs, packed.Packed):
            targets = self.check_batch(inputs.ids, targets)[1]
            return inputs.joined(targets), targets
        inputs, targets = self.check_ids("inputs", inputs), self.check_ids("targets", targets, ignorable=True)
        if inputs.shape != targets.shape:
            raise ValueError(f"inputs {inputs.shape} and targets {targets.shape} must have the same shape.")
        return inputs, targets

    def count(self, targets: np.ndarray) -> tuple[int, int]:
        return targets.size, int(np.count_nonzero(targets != IGNORED))

    def check_ids(self, name: str, ids: Any, ignorable: bool = False) -> np.ndarray:
        ids, vocab_size = np.asarray(ids), self.config.vocab_size
        self._check_shape(name, ids)
        if wrong := first_out_of_range(ids, vocab_size, ignorable):
            allowed = f"0 to {vocab_size - 1}" + (f", or {IGNORED} to ignore one" if ignorable else "")
            raise ValueError(f"{name}{wrong}, out of range: with vocab_size {vocab_size}, token ids are {allowed}.")
        return np.ascontiguousarray(ids, np.int32)

    def _check_shape(self, name: str, ids: Array) -> None:
        if ids.ndim != 2 or not ids.size or ids.dtype.kind not in "iu":
            raise ValueError(f"{name} must be integers of shape [batch, seq], not {ids.dtype} of shape {ids.shape}.")
        if ids.shape[1] > (limit := self.config.max_seq_len):
            raise ValueError(f"{name} has sequences of {ids.shape[1]} tokens, past max_seq_len ({limit}).")

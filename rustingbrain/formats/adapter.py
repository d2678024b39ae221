"""A LoRA adapter's folder, in the format of the `peft` library.

PEFT has an A [rank, in] and a B [out, rank] for each projection, where we fuse Q, K and V, and gate and up.
"""

import json
import math
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..checks import number, whole_number
from ..data.text import read_json
from ..data.tokenizer import Tokenizer
from ..models.transformer import Block, Transformer
from ..nn import Dense, MixtureOfExperts
from . import adapter_base, checkpoints, destination, hub, huggingface, lm, tensors
from .folder import ADAPTER_CONFIG as CONFIG
from .folder import ADAPTER_WEIGHTS as WEIGHTS
from .folder import FILES, check_saveable, holds_our_model, replacing

FORMAT_VERSION = 1
VERSION_KEY, NORM_KEY, BASE_KEY = "rustingbrain_format_version", "rustingbrain_base", "rustingbrain_base_weights"
"""In the weights' metadata, because PEFT warns of keys in its config that it does not know."""
MAX_RANK = 4096
EXPERTS = "experts"
"""Among an adapter's modules, it stands for both matrices of every expert."""

_PREFIX, _A, _B = "base_model.model.", ".lora_A.weight", ".lora_B.weight"
_ROWS = ".token_adapter.trainable_tokens_delta"
"""Despite its name, this tensor holds the rows themselves."""
_STACKS = {"gate_up": "mlp.experts.base_layer", "down": "mlp.experts"}
"""PEFT wraps the experts' module once for each stack. A is [experts * rank, in], and B [out, rank * experts]."""
_EXPERT_PARAMETERS = ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]
_TABLES = {"embedding": "model.embed_tokens", "head": "lm_head"}
_READ = {"peft_type", "r", "lora_alpha", "use_rslora", "base_model_name_or_path", "revision"}
_READ |= {"trainable_token_indices", "target_parameters"}
# These choose the layers, which the tensors tell as well, or bear only on training or on an option that is refused.
_HARMLESS = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    *("auto_mapping", "peft_version", "inference_mode", "lora_dropout", "runtime_config", "eva_config"),
    *("megatron_core", "qalora_group_size"),
}
# The other ways to start an adapter, such as PiSSA, also change the base model's weights.
_ALLOWED = {
    "bias": ("none",),
    "task_type": ("CAUSAL_LM", None),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}


class Projection(NamedTuple):
    """Some of a Dense layer's outputs."""

    layer: Dense
    start: int
    width: int


@dataclass(frozen=True)
class AdapterConfig:
    rank: int
    alpha: float
    modules: tuple[str, ...]
    """The names of the adapted projections."""
    rslora: bool = False
    tokens: dict[str, list[int]] = field(default_factory=dict)
    """By "embedding" and "head", the ids whose rows train as well. A tied head follows the embedding."""

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)


def projections(model: Transformer) -> dict[str, Projection]:
    """All that an adapter can go on, by its name in `transformers` or, in a user's own block, in the model."""
    model_type, found = "llama" if model.block is Block else huggingface.OWN_TYPE, {}
    for name, layer in model.find(Dense).items():
        start = 0
        for piece, rows in huggingface.stored_pieces(f"{name}.weight", model.config, model_type):
            if layer is not model.head:
                found[piece.removesuffix(".weight")] = Projection(layer, start, rows or layer.weight.shape[0])
            start += rows or 0
    return found


def expert_layers(model: Transformer) -> dict[int, MixtureOfExperts]:
    """Of the standard block, by number."""
    layers = enumerate(model.layers) if model.block is Block else ()
    return {i: layer.ffn for i, layer in layers if isinstance(layer.ffn, MixtureOfExperts)}


def by_layer(model: Transformer, modules: Collection[str]) -> dict[Dense, dict[str, Projection]]:
    """The named projections, in the order of their columns."""
    layers: dict[Dense, dict[str, Projection]] = {}
    for name, projection in projections(model).items():
        if name in modules:
            layers.setdefault(projection.layer, {})[name] = projection
    return layers


def short_name(module: str) -> str:
    return module.rpartition(".")[2]


def holds_adapter(folder: Path) -> bool:
    return (folder / CONFIG).is_file()


def check_destination(folder: Path, base: str | None, overwrite: bool) -> None:
    check_saveable(folder)
    if base and Path(base).is_dir() and folder.is_dir() and folder.samefile(base):
        raise ValueError(f"{folder} holds the base model, which the adapter needs. Choose another folder.")
    if overwrite or not (names := destination.contents(folder)):
        return
    with suppress(OSError, ValueError), _opened(folder) as stored:
        if VERSION_KEY in stored.metadata:
            stored.unread.clear()
            return
    raise destination.occupied(folder, names)


def claim_base(base: str, model: Transformer, digest: str) -> bool:
    """Marks the folder `base` as an adapter's base, so that our own commands keep its model.

    False if that model is no longer there. A Hub repository and another program's folder are left as they are.
    """
    folder = Path(base)
    if not folder.is_absolute() or digest == adapter_base.marked_digest(folder):
        return True
    if adapter_base.kept_copies(folder, digest):
        return True
    if holds_adapter(folder) or not holds_our_model(folder):
        return (folder / "config.json").is_file()
    try:
        with lm.stored_weights(folder, model) as read:
            if adapter_base.source_digest(read, model) != digest:
                return False
    except (OSError, ValueError):
        return False
    with suppress(OSError):  # what cannot be marked cannot be replaced either
        (folder / adapter_base.MARKER).write_text(digest, "ascii")
        if checkpoints.is_checkpoint(folder):  # users delete those by hand
            adapter_base.preserve(folder)
    return True


def stored_digest(folder: Path) -> str | None:
    """The digest of an adapter's base: half of one if version 0.1.0 wrote it, and None if peft did."""
    with _opened(folder) as stored:
        stored.unread.clear()
        return stored.metadata.get(BASE_KEY) or stored.metadata.get(NORM_KEY)


def base_sources(folder: Path) -> list[hub.Source]:
    """Where the base of the adapter in `folder` may be. There are several only if a digest can tell them apart."""
    fields, config = read_fields(folder), folder / CONFIG
    base, advice = fields.get("base_model_name_or_path"), "Say where it is with rb.load(adapter, base=...)."
    if not base or not isinstance(base, str):
        raise ValueError(f"{config} names no base model. {advice}")
    digest = stored_digest(folder)
    if digest and Path(base).is_absolute() and (found := adapter_base.candidates(Path(base), folder, digest)):
        return [hub.find(path) for path in found]
    if holds_adapter(Path(base)):
        raise ValueError(f"{config} names {base} as its base model, which is an adapter itself. {advice}")
    try:
        source = hub.find(base, fields.get("revision"))
        if not (source.folder / "config.json").is_file():
            raise FileNotFoundError(f"{base} holds no model.")
    except OSError as error:
        raise OSError(
            f"The adapter in {folder} needs its base model. {error} If it has moved, say where to: with "
            f"rb.load(adapter, base=...), as MODEL of finetune --resume, or in base_model_name_or_path of {config}."
        ) from None
    return [source]


def save(
    folder: Path,
    model: Transformer,
    config: AdapterConfig,
    base: str | None,
    overwrite: bool,
    tokenizer: Tokenizer | None,
    base_digest: str,
) -> None:
    check_destination(folder, base, overwrite)
    arrays = {}
    for layer, names in by_layer(model, config.modules).items():
        assert layer.adapter
        a, b = (model.backend.to_numpy(matrix.value) for matrix in (layer.adapter.a, layer.adapter.b))
        for name, (ranks, columns, _) in zip(names, layer.adapter.operands.pieces(), strict=True):
            arrays[_PREFIX + name + _A] = np.ascontiguousarray(a[ranks], np.float32)
            arrays[_PREFIX + name + _B] = np.ascontiguousarray(b[:, columns].T, np.float32)
    for i, experts in expert_layers(model).items():
        for stack, adapter in (experts.adapters or {}).items():
            a, b = (model.backend.to_numpy(matrix.value).astype(np.float32) for matrix in (adapter.a, adapter.b))
            name = f"{_PREFIX}model.layers.{i}.{_STACKS[stack]}"
            arrays |= {name + _A: a.reshape(-1, a.shape[2]), name + _B: b.transpose(1, 2, 0).reshape(b.shape[1], -1)}
    for table in config.tokens:
        rows = model.backend.to_numpy(getattr(model, table).token_rows.rows.value)
        arrays[_PREFIX + _TABLES[table] + _ROWS] = rows.astype(np.float32)
    fields: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": config.rank,
        "lora_alpha": int(config.alpha) if float(config.alpha).is_integer() else config.alpha,
        "use_rslora": config.rslora,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": _targets(model, [name for name in config.modules if name != EXPERTS]),
    }
    if EXPERTS in config.modules:
        fields["target_parameters"] = _EXPERT_PARAMETERS
    if config.tokens:
        fields["trainable_token_indices"] = {short_name(_TABLES[table]): ids for table, ids in config.tokens.items()}
    metadata = {VERSION_KEY: str(FORMAT_VERSION), NORM_KEY: adapter_base.norm_digest(model), BASE_KEY: base_digest}
    # A model's files go too: left beside an adapter, they would be opened in its place.
    with replacing(folder, list(dict.fromkeys([WEIGHTS, CONFIG, *FILES]))) as staging:
        (staging / CONFIG).write_text(json.dumps(fields, indent=2) + "\n", "utf-8")
        try:
            tensors.write(staging / WEIGHTS, tensors.layout_of(arrays), arrays.values(), metadata)
        except OSError as error:
            raise OSError(f"Cannot save to {folder}: {error}") from None
        if tokenizer:
            tokenizer.save(staging)


def _targets(model: Transformer, modules: Collection[str]) -> list[str]:
    """Short names where they say the same. With experts, PEFT would take the feed-forward names for theirs."""
    short = {short_name(name) for name in modules}
    same = {name for name in projections(model) if short_name(name) in short} == set(modules)
    return sorted(short if same and not (model.config.n_experts and any(".mlp." in m for m in modules)) else modules)


def read_fields(folder: Path) -> dict[str, Any]:
    """The config, once it is known to ask for nothing that we would compute differently."""
    path = folder / CONFIG
    if not path.is_file():
        raise FileNotFoundError(f"{folder} is not an adapter's folder: it has no {CONFIG}.")
    fields = read_json(path)
    if fields.get("peft_type") != "LORA":
        raise ValueError(f"{path}: peft_type is {fields.get('peft_type')!r}, and only 'LORA' is supported.")
    for key, value in fields.items():
        if key not in _READ | _HARMLESS and (value not in _ALLOWED[key] if key in _ALLOWED else value):
            raise ValueError(
                f"{path}: {key}={value!r} is not supported. Merge the adapter with peft's merge_and_unload(), "
                "and open the merged model."
            )
    if (stacks := fields.get("target_parameters")) and not _names_both_stacks(stacks):
        raise ValueError(f"{path}: target_parameters={stacks!r} is not supported, but only {_EXPERT_PARAMETERS}.")
    try:
        whole_number("r", fields.get("r"), most=MAX_RANK)
        number("lora_alpha", fields.get("lora_alpha"))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return fields


def _names_both_stacks(names: Any) -> bool:
    return isinstance(names, list) and sorted(short_name(str(name)) for name in names) == ["down_proj", "gate_up_proj"]


def _opened(folder: Path) -> AbstractContextManager[tensors.Stored]:
    if not (folder / WEIGHTS).exists() and (pickle := folder / "adapter_model.bin").exists():
        raise ValueError(f"{pickle} is a pickle, which can run code and is never opened. Save it again with peft.")
    return tensors.opened([folder / WEIGHTS], f"{CONFIG} and the base model")


def read(folder: Path, model: Transformer) -> tuple[AdapterConfig, dict[str, np.ndarray]]:
    """The config, and the adapter's weights by the names that they will have in the model."""
    fields, path = read_fields(folder), folder / WEIGHTS
    weights: dict[str, np.ndarray] = {}
    rank, tokens = fields["r"], _tokens(folder / CONFIG, fields.get("trainable_token_indices"), model)
    layer_names = {layer: name for name, layer in model.find(Dense).items()}
    with _opened(folder) as stored:
        _check_metadata(path, stored.metadata, model)
        for i, experts in expert_layers(model).items() if fields.get("target_parameters") else ():
            for stack, module in _STACKS.items():
                (n, n_out, n_in), name = getattr(experts, stack).shape, f"{_PREFIX}model.layers.{i}.{module}"
                a, b = stored(name + _A, (n * rank, n_in)), stored(name + _B, (n_out, rank * n))
                ours = f"layers.{i}.ffn.adapters.{stack}"
                weights[f"{ours}.a"] = a.reshape(n, rank, n_in).astype(np.float32)
                weights[f"{ours}.b"] = b.reshape(n_out, rank, n).transpose(2, 0, 1).astype(np.float32, order="C")
        modules = _modules(path, [name for name in stored.unread if not name.endswith(_ROWS)], projections(model))
        modules += (EXPERTS,) if weights else ()
        if not modules:
            raise ValueError(f"{path} holds no tensors.")
        for layer, pieces in by_layer(model, modules).items():
            a = _stacked(stored(_PREFIX + name + _A, (rank, layer.weight.shape[1])) for name in pieces)
            b = _stacked(stored(_PREFIX + name + _B, (piece.width, rank)) for name, piece in pieces.items())
            weights |= {f"{layer_names[layer]}.adapter.a": a, f"{layer_names[layer]}.adapter.b": b.T}
        for table, ids in tokens.items():
            rows = stored(_PREFIX + _TABLES[table] + _ROWS, (len(ids), model.config.d_model))
            weights[f"{table}.token_rows.rows"] = rows.astype(np.float32)
    return AdapterConfig(rank, fields["lora_alpha"], modules, bool(fields.get("use_rslora")), tokens), weights


def _tokens(path: Path, given: Any, model: Transformer) -> dict[str, list[int]]:
    """PEFT's `trainable_token_indices`: ids by layer, or a list for the embedding."""
    by_layer = given if isinstance(given, dict) else {"embed_tokens": given} if given else {}
    tables = {short_name(name): table for table, name in _TABLES.items()}
    tokens = {tables.get(short_name(name), ""): ids for name, ids in by_layer.items()}
    if model.config.tie_embeddings and tokens.get("head") == tokens.get("embedding"):
        tokens.pop("head", None)
    for table, ids in tokens.items():
        known = table == "embedding" or (table == "head" and not model.config.tie_embeddings)
        in_range = isinstance(ids, list) and all(type(i) is int and 0 <= i < model.config.vocab_size for i in ids)
        if not (known and in_range and ids and len(set(ids)) == len(ids)):
            raise ValueError(f"{path}: trainable_token_indices={given!r:.200} does not fit this model.")
    return tokens


def _stacked(matrices: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([matrix.astype(np.float32) for matrix in matrices])


def _check_metadata(path: Path, metadata: dict[str, str], model: Transformer) -> None:
    version = metadata.get(VERSION_KEY, "0")
    if not version.isdecimal() or int(version) > FORMAT_VERSION:
        raise ValueError(f"{path}: format version {version} needs a newer rustingbrain.")
    other_norm = NORM_KEY in metadata and metadata[NORM_KEY] != adapter_base.norm_digest(model)
    if other_norm or (BASE_KEY in metadata and metadata[BASE_KEY] != adapter_base.digest(model)):
        raise ValueError(
            f"{path} was trained on other base weights than this model has. Say where the model that it was trained "
            "on is: rb.load(adapter, base=...), or MODEL with finetune --resume."
        )


def _modules(path: Path, names: Iterable[str], known: Collection[str]) -> tuple[str, ...]:
    modules = set()
    for name in sorted(names):
        module = name.removeprefix(_PREFIX).removesuffix(_A).removesuffix(_B)
        if module not in known or not name.endswith((_A, _B)):
            raise ValueError(
                f"{path} holds {name}, which has no place in this model. Adapters go on the projections of attention "
                "and of feed-forward layers, and on stacked experts, not on embeddings, the head or routers."
            )
        modules.add(module)
    return tuple(name for name in known if name in modules)

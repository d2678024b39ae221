"""The language model's calls that add, store and merge a LoRA adapter."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..checks import number, whole_number
from ..data.text import StrPath
from ..data.tokenizer import Tokenizer
from ..formats import adapter as adapter_format
from ..formats.adapter import AdapterConfig, short_name
from ..formats.folder import TOKENIZER
from ..nn import Dense, Parameter
from ..nn.lora import Adapter, merged_weight
from .text_model import TextModel

RANK = 16


class Adapting(TextModel):
    adapter_config: AdapterConfig | None = None
    """Of the model's adapter, if it has one."""
    _frozen: frozenset[Parameter] = frozenset()
    """The parameters that trained until the adapter came."""

    def add_adapter(
        self, rank: int = RANK, alpha: float | None = None, targets: str | Iterable[str] | None = None
    ) -> None:
        """Freeze the model, and add an adapter that starts by changing nothing and is scaled by alpha / rank.

        alpha is twice the rank by default. `targets` names projections, such as "q_proj,v_proj". By default they are
        all those of attention and, in a model without experts, those of the feed-forward layers.
        """
        rank = whole_number("rank", rank, most=adapter_format.MAX_RANK)
        alpha = 2 * rank if alpha is None else number("alpha", alpha)
        self._attach(AdapterConfig(rank, alpha, self._targeted(targets)), None)

    def load_adapter(self, path: StrPath) -> None:
        """Freeze the model, and add the adapter that `save_adapter`, `finetune` or the peft library saved there."""
        self._attach(*adapter_format.read(Path(path), self))

    def save_adapter(self, path: StrPath, *, base: StrPath | None = None, overwrite: bool = False) -> None:
        """Write the adapter alone, as a PEFT folder. `base` is where `rb.load` will find the model that it adapts."""
        if base is None and self.source is None and self.adapter_config:
            raise ValueError(
                "The base weights were not loaded as they are now, so the adapter alone would not be enough. "
                "Call save for the whole model, or say with base= where they are stored."
            )
        if base is not None and Path(base).is_dir():
            base = Path(base).absolute()
        self._write_adapter(Path(path), self.source if base is None else str(base), overwrite)

    def merge_adapter(self) -> None:
        """Add the adapter to the weights that it adapts, and remove it. All that it froze trains again."""
        self._need_adapter()
        self.refuse_if_quantized("merged with its adapter")
        with self.backend.active():
            for layer in self.find(Dense).values():
                if layer.adapter:
                    layer.weight.weight = self._placed(layer.weight, merged_weight(self, layer.weight, layer.adapter))
                    layer.adapter = None
        for parameter in self._frozen:
            parameter.trainable = True
        self.adapter_config = self.source = self.storage = None

    def load_state_dict(self, weights: Mapping[str, Any]) -> None:
        super().load_state_dict(weights)
        if self.adapter_config is None:
            self.source = None

    def _need_adapter(self) -> AdapterConfig:
        if self.adapter_config is None:
            raise ValueError("The model has no adapter. Call add_adapter or load_adapter first.")
        return self.adapter_config

    def _write_adapter(self, folder: Path, base: str | None, overwrite: bool) -> None:
        write_tokenizer = self.tokenizer.save if self.tokenizer else None
        adapter_format.save(folder, self, self._need_adapter(), base, overwrite, write_tokenizer)

    def _restore_adapter(self, folder: Path) -> None:
        config, stored = adapter_format.read(folder, self)
        if config != self.adapter_config:
            raise ValueError(f"The adapter in {folder} has another rank, alpha or targets than the model's.")
        self._fill_adapters(stored)

    def _narrow_frozen(self) -> None:
        """Frozen matrices give up the wide copies that only an update would read. No product changes."""
        with self.backend.active():
            for parameter in self._frozen:
                if parameter.is_matrix and parameter.value.dtype != self.dtype:
                    parameter.weight = self._placed(
                        parameter, self.backend.to_numpy(parameter.value).astype(self.dtype)
                    )
        self.storage = None

    def _targeted(self, targets: str | Iterable[str] | None) -> tuple[str, ...]:
        known = adapter_format.projections(self)
        if targets is None:
            return tuple(name for name in known if not (self.config.n_experts and ".mlp." in name))
        wanted = [name.strip() for name in (targets.split(",") if isinstance(targets, str) else targets)]
        for target in wanted or [""]:
            if not any(f".{name}".endswith(f".{target}") for name in known):
                choices = ", ".join(dict.fromkeys(map(short_name, known)))
                experts = " Experts and routers take no adapter." * bool(self.config.n_experts)
                raise ValueError(f"targets names {target!r}, but this model's projections are {choices}.{experts}")
        return tuple(name for name in known if f".{name}".endswith(tuple(f".{target}" for target in wanted)))

    def _attach(self, config: AdapterConfig, stored: dict[Dense, tuple[np.ndarray, np.ndarray]] | None) -> None:
        if self.adapter_config:
            raise ValueError("The model already has an adapter. Go on training it, or call merge_adapter first.")
        if not config.modules:
            raise ValueError("The model's blocks have no Dense layer for an adapter to go on.")
        if self.storage is not None:  # a trainer has had the weights
            self.source = None
        self._frozen = frozenset(parameter for parameter in self.parameters().values() if parameter.trainable)
        for parameter in self._frozen:
            parameter.trainable = False
        rng = np.random.default_rng([self.seed, 1])
        for layer, pieces in adapter_format.by_layer(self, config.modules).items():
            spans = [(piece.start, piece.width) for piece in pieces.values()]
            layer.adapter = adapter = Adapter(layer.weight.shape[1], spans, config.rank, config.scale)
            self._fill_adapters({layer: stored[layer] if stored else (adapter.a.draw(rng), adapter.b.draw(rng))})
        self.adapter_config = config

    def _fill_adapters(self, matrices: dict[Dense, tuple[np.ndarray, np.ndarray]]) -> None:
        with self.backend.active():
            for layer, values in matrices.items():
                assert layer.adapter
                for parameter, host in zip((layer.adapter.a, layer.adapter.b), values, strict=True):
                    parameter.weight = self._placed(parameter, host)
        self.storage = None


def load_adapted(folder: Path, load_base: Callable[[str, str | None], Any]) -> Any:
    """The model that an adapter's folder names, with the adapter and with the folder's tokenizer if it has one."""
    fields, config = adapter_format.read_fields(folder), folder / adapter_format.CONFIG
    base, advice = fields.get("base_model_name_or_path"), "Open the base model, and call load_adapter on it."
    if not base or not isinstance(base, str):
        raise ValueError(f"{config} names no base model. {advice}")
    if adapter_format.holds_adapter(Path(base)):
        raise ValueError(f"{config} names {base} as its base model, which is an adapter itself. {advice}")
    try:
        lm = load_base(base, fields.get("revision"))
    except OSError as error:
        cure = f"If it has moved, correct base_model_name_or_path in {config}."
        raise OSError(f"The adapter in {folder} needs its base model. {error} {cure}") from None
    if not isinstance(lm, Adapting):
        raise ValueError(f"{config} names {base} as its base model, which is not a language model.")
    lm.load_adapter(folder)
    if (folder / TOKENIZER).exists():
        tokenizer, ends = Tokenizer.load(folder), lm.tokenizer.end_ids if lm.tokenizer else ()
        tokenizer.end_ids = tuple(dict.fromkeys([*tokenizer.end_ids, *ends]))  # peft saves no generation config
        lm.tokenizer = tokenizer
    return lm

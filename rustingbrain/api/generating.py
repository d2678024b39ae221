"""The language model's calls that write text."""

from collections import Counter
from collections.abc import Sequence
from typing import overload

import numpy as np

from ..checks import whole_number
from ..data.tokenizer import Tokenizer
from ..inference.generation import generate
from ..inference.sampling import Sampling
from .text_model import TextModel

PROMPTS_AT_ONCE = 32


class Generating(TextModel):
    @overload
    def generate(self, prompt: str, max_new_tokens: int = ..., **options: float | None) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Sequence[str], max_new_tokens: int = ..., **options: float | None) -> list[str]: ...

    def generate(  # type: ignore[misc]
        self,
        prompt: str | Sequence[str],
        max_new_tokens: int = 200,
        *,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> str | list[str]:
        """The text that follows a prompt, or each of a list. Temperature 0 is greedy; a seed makes sampling repeat."""
        tokenizer, sampling = self._need_tokenizer(), Sampling(temperature, top_k, top_p)
        whole_number("max_new_tokens", max_new_tokens, least=0)
        entropy = np.random.SeedSequence(None if seed is None else whole_number("seed", seed, least=0)).entropy
        prompts = [prompt] if isinstance(prompt, str) else list(prompt)
        encoded = [self._prompt_ids(tokenizer, text) for text in prompts]
        # A prompt's random numbers do not depend on its neighbours, yet a repeated prompt gets new ones.
        repeats: Counter[str] = Counter()
        rngs = []
        for text in prompts:
            rngs.append(np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=[repeats[text]])))
            repeats[text] += 1
        texts = []
        for start in range(0, len(prompts), PROMPTS_AT_ONCE):
            some = slice(start, start + PROMPTS_AT_ONCE)
            outputs = generate(
                self, encoded[some], rngs[some], max_new_tokens, sampling, tokenizer.ids, tokenizer.end_id
            )
            # Decoded after their prompts, because some tokenizers drop a space at the start of a text.
            for ids, new in zip(encoded[some], outputs, strict=True):
                texts.append(tokenizer.decode(ids + new)[len(tokenizer.decode(ids)) :])
        return texts[0] if isinstance(prompt, str) else texts

    def _prompt_ids(self, tokenizer: Tokenizer, prompt: str) -> list[int]:
        ids = tokenizer.encode(prompt).tolist()
        if not ids:
            raise ValueError("The prompt is empty; give at least one character to continue from.")
        if len(ids) > self.config.max_seq_len:
            raise ValueError(
                f"The prompt has {len(ids)} tokens, past the model's max_seq_len ({self.config.max_seq_len})."
            )
        return ids

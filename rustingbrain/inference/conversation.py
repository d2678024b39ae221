"""A chat of several turns."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .completion import NEW_TOKENS, Completion, check_options, split_settings

if TYPE_CHECKING:
    from ..api.lm import TransformerLm


class Conversation:
    """Messages that a model answers one after another. When they outgrow it, it forgets the earliest exchanges."""

    def __init__(
        self,
        lm: "TransformerLm",
        system: str | None = None,
        max_new_tokens: int = NEW_TOKENS,
        **options: Any,
    ) -> None:
        sampling, self._variables = split_settings(lm.need_tokenizer(), options)
        check_options(max_new_tokens, sampling)
        self._lm, self._max_new_tokens, self._options = lm, max_new_tokens, options
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._length([{"role": "user", "content": "Hello"}])  # a model that cannot chat says so before anyone types
        self.messages: list[dict[str, str]] = []
        """Every question and answer so far, forgotten or not."""
        self.completion: Completion | None = None
        """The latest answer, once it is whole."""

    def _length(self, messages: list[dict[str, str]]) -> int:
        return len(self._lm.need_tokenizer().encode_chat(self._system + messages, **self._variables))

    def say(self, text: str) -> Iterator[str]:
        """The answer, in pieces. One that is cut short is remembered as far as it got."""
        question, answer = {"role": "user", "content": text}, {"role": "assistant", "content": ""}
        limit, known = self._lm.config.max_seq_len, [*self.messages, question]
        while len(known) > 1 and self._length(known) > limit - min(self._max_new_tokens, limit // 2):
            known = known[2:]
        pieces = self._lm.stream(self._system + known, self._max_new_tokens, **self._options)
        self.messages += [question, answer]
        self.completion = None
        for piece in pieces:
            answer["content"] += piece
            yield piece
        self.completion = pieces.completion

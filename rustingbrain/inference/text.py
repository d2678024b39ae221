"""From tokens, as they come, to pieces of text that are final."""

from collections.abc import Callable, Sequence

from ..data.tokenizer.tokenizer import BROKEN


class TextStream:
    """Holds text back while it ends inside a character, or in what may become a stop string."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._decode = decode
        self._stops = stops
        self._held = ""
        # Tokens are decoded after those before them, because some tokenizers drop a space at the start of a text.
        self._before, self._given = list(prompt), len(decode(list(prompt)))
        self._waiting: list[int] = []
        self.stopped = False
        """A stop string came. Neither it nor anything after it is given."""

    def add(self, token: int) -> str:
        self._waiting.append(token)
        text = self._decode(self._before + self._waiting)
        whole = text.rstrip(BROKEN)[self._given :]
        if text.endswith(BROKEN) or not whole:
            self._given += len(whole)
        else:
            self._before, self._given, self._waiting = self._waiting, len(self._decode(self._waiting)), []
        return self._release(whole)

    def finish(self) -> str:
        """All that is still held back."""
        if self.stopped:
            return ""
        return self._release(self._decode(self._before + self._waiting)[self._given :]) + self._held

    def _release(self, new: str) -> str:
        text = self._held + new
        if found := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        starts = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        cut = next(starts, len(text))
        self._held = text[cut:]
        return text[:cut]

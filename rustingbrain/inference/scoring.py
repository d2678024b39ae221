"""How likely a model finds each of some completions of a prompt."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..backends.operands import IGNORED
from ..data.tokenizer import Tokenizer
from ..models.transformer import BATCH_ROWS, Transformer
from ..nn.tensor import current_pass


def score(model: Transformer, tokenizer: Tokenizer, prompt: Any, completions: Sequence[str]) -> np.ndarray:
    """The prompt has the tokens that `generate` or `chat` would give it, and no end token is added."""
    if current_pass.get():
        raise ValueError("score works on text, which a step does not have. Inside a loss, call logprobs.")
    if isinstance(prompt, str):
        context, text = tokenizer.encode_prompt(prompt), prompt
    else:
        context = tokenizer.encode_chat(prompt)
        text = tokenizer.decode(context)
    if not len(context):
        raise ValueError("The prompt is empty; give at least one character to continue from.")
    if odd := [type(x).__name__ for x in completions if not isinstance(x, str)]:
        raise ValueError(f"A completion must be a string, not {odd[0]}.")
    sequences = [np.concatenate([context, tokenizer.encode_after(text, x)]) for x in completions]
    if (longest := max(map(len, sequences), default=0)) > model.config.max_seq_len + 1:
        raise ValueError(
            f"The prompt and a completion have {longest} tokens, past max_seq_len ({model.config.max_seq_len})."
        )

    scores = np.zeros(len(sequences))
    lengths = np.array([len(ids) for ids in sequences])
    waiting = [i for i in np.argsort(-lengths) if lengths[i] > len(context)]
    while waiting:
        length = len(sequences[waiting[0]])
        rows, waiting = waiting[: max(1, BATCH_ROWS // length)], waiting[max(1, BATCH_ROWS // length) :]
        ids = np.full((len(rows), length), IGNORED, np.int32)
        for row, i in enumerate(rows):
            ids[row, : len(sequences[i])] = sequences[i]
        logprobs = model.logprobs(np.maximum(ids[:, :-1], 0), ids[:, 1:])
        scores[rows] = logprobs[:, len(context) - 1 :].sum(axis=1, dtype=np.float64)
    return scores

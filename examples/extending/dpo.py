"""Direct preference optimisation (DPO) of a LoRA adapter, as a loss of your own.

python examples/extending/dpo.py MODEL PAIRS.jsonl

Each line of the file has a "prompt", and a "chosen" and a "rejected" answer. The last tenth is held out.
"""

import json
import sys
from pathlib import Path

import numpy as np

import rustingbrain as rb
from rustingbrain import ops

BETA, BATCH_SIZE = 0.1, 8


def dpo_loss(model, inputs, targets, reference):
    """inputs and targets are [pairs, 2, seq], the chosen answer first. `reference` has the untuned model's scores."""
    seq_len = inputs.shape[-1]
    logprobs = model.logprobs(inputs.reshape(-1, seq_len), targets.reshape(-1, seq_len))
    gains = logprobs.sum(axis=1).reshape(-1, 2) - reference
    return -ops.log_sigmoid(BETA * (gains[:, 0] - gains[:, 1]))


def prompt_of(lm, pair):
    return [{"role": "user", "content": pair["prompt"]}] if lm.tokenizer.chat_template else pair["prompt"]


def encode(lm, pairs):
    """Only the answers are targets. All are padded to one length, so that the step keeps its shape."""
    tokenizer, rows = lm.tokenizer, []
    for pair in pairs:
        prompt = prompt_of(lm, pair)
        context = tokenizer.encode_prompt(prompt) if isinstance(prompt, str) else tokenizer.encode_chat(prompt)
        rows += [(len(context), [*context, *tokenizer.encode(pair[side])]) for side in ("chosen", "rejected")]
    shape = len(rows), max(len(ids) for _, ids in rows) - 1
    inputs, targets = np.zeros(shape, int), np.full(shape, -100)
    for row, (start, ids) in enumerate(rows):
        inputs[row, : len(ids) - 1] = ids[:-1]
        targets[row, start - 1 : len(ids) - 1] = ids[start:]
    reference = lm.logprobs(inputs, targets).sum(axis=1)
    return [x.reshape(len(pairs), 2, *x.shape[1:]) for x in (inputs, targets, reference)]


def train(lm, pairs, steps, **settings):
    arrays = encode(lm, pairs)

    def batch(step):
        rows = np.random.default_rng(step).choice(len(pairs), BATCH_SIZE, replace=False)
        return [x[rows] for x in arrays]

    lm.add_adapter()
    return lm.fit(batch, steps, loss=dpo_loss, **settings)


def accuracy(lm, pairs):
    """How often the model finds the chosen answer likelier than the rejected one."""
    scores = [lm.score(prompt_of(lm, pair), [pair["chosen"], pair["rejected"]]) for pair in pairs]
    return np.mean([chosen > rejected for chosen, rejected in scores])


if __name__ == "__main__":
    lm = rb.load(sys.argv[1])
    pairs = [json.loads(line) for line in Path(sys.argv[2]).read_text("utf-8").splitlines()]
    cut = len(pairs) * 9 // 10
    before = accuracy(lm, pairs[cut:])
    train(lm, pairs[:cut], steps=cut // BATCH_SIZE, out="dpo", overwrite=True)
    print(f"Held-out preference accuracy went from {before:.0%} to {accuracy(lm, pairs[cut:]):.0%}.")

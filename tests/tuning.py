"""Adapters and examples for toy models."""

import numpy as np

from rustingbrain.data.examples.reader import Example, ExampleReader

from .toys import DENSE


def with_lively_adapter(lm, rank=4, **options):
    """A new adapter changes nothing, and would hide a wrong piece or scale."""
    lm.add_adapter(rank, **options)
    rng = np.random.default_rng(1)
    weights = lm.state_dict()
    lm.load_state_dict(
        weights | {name: rng.normal(0, 0.1, w.shape) for name, w in weights.items() if "adapter" in name}
    )
    return lm


def examples(n, shared=3, longest=12, seed=0):
    """Each has the same first tokens, a prompt, and an answer that counts on from the prompt's last token."""
    rng, found = np.random.default_rng(seed), []
    for _ in range(n):
        prompt, n_answer = (
            rng.integers(DENSE.vocab_size, size=rng.integers(1, longest - shared - 2)),
            rng.integers(1, 4),
        )
        ids = np.concatenate([np.arange(shared), prompt, (prompt[-1] + 1 + np.arange(n_answer)) % DENSE.vocab_size])
        targets = np.where(np.arange(len(ids)) < shared + len(prompt), -100, ids)
        found.append(Example(ids[:-1].astype(np.int32), targets[1:].astype(np.int32)))
    return found


def padded(some):
    """One example a sequence."""
    length = max(len(x.inputs) for x in some)
    inputs = [np.pad(x.inputs, (0, length - len(x.inputs))) for x in some]
    return np.array(inputs), np.array(
        [np.pad(x.targets, (0, length - len(x.inputs)), constant_values=-100) for x in some]
    )


def talk(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]


def shown(tokenizer, record):
    """The text of each of a record's examples, with what is learnt in brackets."""
    reader = ExampleReader(tokenizer, 999)
    return [example.marked(reader.tokenizer, "[", "]") for example in reader.read([("here", record)]).kept]

"""Launches and bytes of one training step, counted on the simulated card: `python -m tests.cuda.traffic 4 1024`.

A launch's bytes are those that it reads plus those that it writes, each counted once however often it is touched.
"""

import argparse
from collections import defaultdict

import numpy as np
import pytest

import rustingbrain as rb

from .choosers import Nth
from .simulated.gpu import INDEX, Gpu
from .simulated.libraries import install

MODEL = rb.LmConfig(vocab_size=32000, d_model=768, n_layers=16, n_heads=12, n_kv_heads=4, d_ff=1408)
KINDS = {
    "cublas.gemm": "products",
    "sum": "loss total",
    "move_rows": "embedding",
    **dict.fromkeys(["forward", "query_gradient", "key_value_gradient"], "attention"),
    **dict.fromkeys(["sum_squares", "record_norm"], "clipping"),
}


def counted(config, batch, seq_len):
    """Launches and bytes by kind of work, for a replayed bfloat16 step with AdamW on a simulated H100."""
    gpu, ids = Gpu(sparse=True), np.zeros((batch, seq_len), int)
    with pytest.MonkeyPatch.context() as patch:
        install(patch, gpu)
        backend = rb.get_backend(f"cuda:{INDEX}")
        backend.verify = False
        backend.tuner = Nth(0)
        trainer = rb.Trainer(rb.TransformerLm(config, backend, weights=lambda _, shape: np.zeros(shape, np.float32)))
        for _ in range(2):
            gpu.launches.clear()
            trainer.step(ids, ids)
    totals = defaultdict(lambda: np.zeros(2, int))
    for launch in gpu.launches:
        totals[KINDS.get(launch.name, launch.name.removesuffix("_backward"))] += 1, launch.bytes_moved
    return dict(totals)


def fewest(config, batch, seq_len):
    """The same for a dense model with a tied head, if each operation were one launch that touched each operand once.

    RoPE would ride on its neighbours, and gradients would be written without being zeroed or read first.
    """
    rows, layers, width, hidden, heads = batch * seq_len, config.n_layers, config.d_model, config.hidden, config.heads
    layer = [(width, heads.width), (heads.q_width, width), (width, 2 * hidden), (hidden, width)]
    matrices, norms = [*layer * layers, (width, config.vocab_size)], 2 * layers + 1
    parameters = sum(a * b for a, b in matrices) + norms * width
    return {
        "products": (3 * len(matrices), sum(3 * 2 * rows * (a + b) + (2 + 2 + 4) * a * b for a, b in matrices)),
        "attention": (2 * layers, layers * rows * (3 * 2 * (heads.width + heads.q_width) + 2 * 4 * heads.n_heads)),
        "rope": (0, 0),
        # Four arrays each way, but the first norm has no branch and the last no second gradient.
        "rms_norm": (2 * norms, (8 * norms - 3) * 2 * rows * width + norms * 2 * 4 * rows),
        "swiglu": (2 * layers, layers * (3 + 5) * 2 * rows * hidden),
        "cross_entropy": (1, 2 * 2 * rows * config.vocab_size),
        "embedding": (2, width * (2 * 2 * rows + (2 + 2 * 4) * min(rows, config.vocab_size))),
        "clipping": (1, 4 * parameters),
        "adamw": (1, (4 * 4 + 3 * 4 + 2) * parameters),
        "loss total": (1, 4 * rows),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("batch", type=int)
    parser.add_argument("seq_len", type=int)
    shape = vars(parser.parse_args())
    found, least = counted(MODEL, **shape), fewest(MODEL, **shape)
    rows = {kind: np.array([*found[kind], *least.get(kind, (0, 0))]) for kind in least | found}
    print("| Work | Launches | Fewest | MB | Fewest |\n|---|---|---|---|---|")
    for kind, (launches, moved, fewest_launches, fewest_moved) in (rows | {"all": sum(rows.values())}).items():
        print(f"| {kind} | {launches} | {fewest_launches} | {moved / 1e6:,.0f} | {fewest_moved / 1e6:,.0f} |")


if __name__ == "__main__":
    main()

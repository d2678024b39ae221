"""Writes one tiny example of each stored format, and what it gave: `python -m tests.stored.make v2`.

Run it when a format gets a new version. The folders of earlier versions never change.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import pandas as pd

import rustingbrain as rb
from rustingbrain.data.corpus import token_files
from rustingbrain.data.corpus.holdout import Part
from tests.toys import with_lively_weights

TEXT = "".join(f"{n} cats sat on {n * 7 % 10} mats.\n" for n in range(60))
IDS, ROWS = [[3, 1, 4, 1, 5]], [[0.5, -1.0], [2.0, 0.25]]
TABLE = pd.DataFrame(
    {
        "size": [n / 4 for n in range(40)],
        "colour": ["red", "green"] * 20,
        "day": [f"2024-0{1 + n % 9}-15" for n in range(40)],
        "kind": ["small"] * 20 + ["large"] * 20,
    }
)
SHAPE = dict(d_model=8, n_layers=2, n_heads=2, n_kv_heads=1, d_ff=8, n_experts=2, moe_layers=(1,), qk_norm=True)
EXACT = dict(backend="numpy", precision="float32")


def without_absolute_paths(file):
    file.write_text(file.read_text().replace(json.dumps(f"{Path.cwd()}{os.sep}")[1:-1], ""))


def make():
    Path("text.txt").write_text(TEXT)
    lm = with_lively_weights(rb.TransformerLm(rb.LmConfig(vocab_size=264, max_seq_len=16, **SHAPE), **EXACT))
    lm.tokenizer = rb.Tokenizer.bpe([TEXT], 264).for_chat()
    lm.save("lm")
    gave = {"lm": lm.logits(IDS)[0, -1, :8], "ids": lm.tokenizer.encode_chat([{"role": "user", "content": "2 cats"}])}

    lm = rb.load("lm", **EXACT)
    lm.add_adapter(rank=2)
    lm.fit("text.txt", 3, optimizer=rb.Adam(0.1), progress=False)
    lm.save_adapter("adapter")
    without_absolute_paths(Path("adapter/adapter_config.json"))
    gave["adapter"] = lm.logits(IDS)[0, -1, :8]

    Path("tokens").mkdir()
    token_files.write(Path("tokens"), [Part(False, 0, TEXT[:40]), Part(True, 0, TEXT[40:60])], lm.tokenizer)

    settings = dict(vocab_size=264, seq_len=8, batch_size=2, optimizer="muon", dropout=0.1, progress=False)
    rb.train("text.txt", "run", steps=4, **SHAPE, **EXACT, **settings)
    shutil.rmtree("run/tensorboard")
    for lock in Path("run").glob(".*"):
        lock.unlink()
    shutil.copytree("run", "resumed")
    gave["run"] = rb.train((), "resumed", resume=True, steps=8, progress=False).history.losses
    shutil.rmtree("resumed")
    without_absolute_paths(Path("run/run.json"))

    net = rb.Network([2, 3, 2], activation="tanh", output="softmax")
    net.fit(ROWS, [0, 1], epochs=2, progress=False)
    net.save("network")
    gave["network"] = net.predict(ROWS)
    gave["table"] = rb.fit_table(TABLE, "kind", out="table", hidden=[3], epochs=3).predict(TABLE)["probability_small"]
    Path("gave.json").write_text(json.dumps(gave, default=lambda array: array.tolist()) + "\n")


if __name__ == "__main__":
    (folder := Path(__file__).with_name(sys.argv[1])).mkdir()
    os.chdir(folder)
    make()

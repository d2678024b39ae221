"""Time and memory to prepare a corpus, beside the `tokenizers` library alone: python -m bench.corpus --help"""

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np

from rustingbrain import Tokenizer
from rustingbrain.data.corpus.prepare import Corpus
from rustingbrain.data.text import text_parts
from rustingbrain.data.tokenizer.encoder import pieces

VOCAB_SIZE, VAL_FRACTION = 32000, 0.05
BASELINE_CHARACTERS = 10**8
ENDINGS = {
    "lines": [b" "] * 16 + [b", ", b", ", b". ", b".\n"],
    "one-line": [b" "] * 16 + [b", ", b", ", b". ", b". "],
    "no-spaces": [b""],
}
LETTERS = [np.frombuffer(letters, np.uint8) for letters in (b"tnshrdlcmwfg", b"eaoiu")]


def write_text(file, n_bytes, shape, seed):
    """Words by Zipf's law. New ones never stop coming, as in real text; a text that repeats would flatter us."""
    rng, endings = np.random.default_rng(seed), np.array(ENDINGS[shape], "S2").view(np.uint8).reshape(-1, 2)
    with file.open("wb") as stream:
        while (left := n_bytes - stream.tell()) > 0:
            ranks = (5 * np.minimum(rng.pareto(0.3, 1 << 18), 1e11)).astype(np.int64) + 1
            rows, cells = np.arange(len(ranks)), np.zeros((len(ranks), 16), np.uint8)
            cells[:, -2:] = endings[rng.integers(len(endings), size=len(ranks))]
            cells[:, 0] = LETTERS[1][ranks % 5]
            for place in range(1, 14):
                ranks, digits = np.divmod(ranks, len(letters := LETTERS[(place - 1) % 2]))
                cells[rows, place] = letters[digits]
                rows, ranks = rows[ranks > 0], ranks[ranks > 0]
            stream.write(cells[cells > 0].tobytes()[:left])


def prepare(file, tokenizer, cache, save_to=None):
    os.environ["RUSTINGBRAIN_TOKEN_CACHE"] = str(cache)
    start = time.perf_counter()
    corpus = Corpus.read(file, tokenizer, VOCAB_SIZE, VAL_FRACTION)
    seconds = time.perf_counter() - start
    if save_to:
        corpus.tokenizer.save(save_to)
    if sys.platform == "linux":  # where getrusage would include the parent's peak
        return seconds, int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**10
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def library_alone(file, tokenizer):
    """Bytes a second of its fastest call, on all cores. Reading, cutting and storing are not timed."""
    inner, remaining = Tokenizer.load(tokenizer).inner, (piece.text for piece in pieces(text_parts(file)))
    n_bytes, seconds = 0, 0.0
    while n_bytes < BASELINE_CHARACTERS and (batch := list(islice(remaining, 256))):
        start = time.perf_counter()
        inner.encode_batch_fast(batch, add_special_tokens=False)
        seconds += time.perf_counter() - start
        n_bytes += len("".join(batch).encode())
    return n_bytes / seconds


def in_a_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(file, options, scratch):
    megabytes, tokenizer = file.stat().st_size / 1e6, options.tokenizer or scratch

    def report(what, seconds, peak):
        print(f"{megabytes:,.0f} MB, {what}: {seconds:.2f} s, {megabytes / seconds:.1f} MB/s, peak {peak:.0f} MiB")

    if not options.tokenizer:
        report("learning BPE too", *in_a_new_process(prepare, file, "bpe", scratch / "first", scratch))
    report("with a given tokenizer", *in_a_new_process(prepare, file, tokenizer, scratch / "second"))
    report("from the cache", *in_a_new_process(prepare, file, tokenizer, scratch / "second"))
    if not options.no_baseline:
        print(f"the library alone: {in_a_new_process(library_alone, file, tokenizer) / 1e6:.1f} MB/s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--file", type=Path, help="an uncompressed UTF-8 text, instead of one made from the seed")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--shape", choices=ENDINGS, default="one-line")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tokenizer", type=Path, help="a tokenizer.json, instead of learning one")
    parser.add_argument("--no-baseline", action="store_true", help="skip the library's run on the first 100 MB")
    options = parser.parse_args()
    for megabytes in [None] if options.file else options.megabytes:
        with tempfile.TemporaryDirectory() as scratch:
            if megabytes:
                write_text(Path(scratch, "text.txt"), megabytes * 10**6, options.shape, options.seed)
            measure(options.file or Path(scratch, "text.txt"), options, Path(scratch))


if __name__ == "__main__":
    main()

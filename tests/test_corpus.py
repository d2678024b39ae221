"""Which text a corpus is made of, how it is divided, and how it is encoded."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random
import sys
import tracemalloc

import numpy as np
import pyarrow
import pytest
import tokenizers
from pyarrow import parquet
from tokenizers import normalizers, pre_tokenizers

from rustingbrain import Tokenizer
from rustingbrain.data import records
from rustingbrain.data.corpus import prepare as corpus_module
from rustingbrain.data.corpus import words
from rustingbrain.data.corpus.documents import documents
from rustingbrain.data.corpus.prepare import Corpus
from rustingbrain.data.tokenizer import bpe_sample
from rustingbrain.data.tokenizer.encoder import pieces
from tests.toys import SCRIPTS

END = "<|endoftext|>"
TEXTS = ["Première ligne\nsecond line\n", "b\u2028c 🙂", "last"]


def read(paths, tokenizer="bpe", val_fraction=0.0, vocab_size=300, **options):
    return Corpus.read(paths, tokenizer, vocab_size, val_fraction, **options)


def sides(corpus):
    return [corpus.tokenizer.decode(ids).split(END) if len(ids) else [] for ids in (corpus.training, corpus.validation)]


def whole(paths, **options):
    return ["".join(parts) for parts in documents(paths, **options)]


def jsonl(texts, field="text"):
    return "".join(json.dumps({"id": i, field: each}, ensure_ascii=False) + "\n" for i, each in enumerate(texts))


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def test_every_format_gives_the_same_corpus(tmp_path):
    lines = jsonl(TEXTS).encode()
    untidy = "\ufeff" + jsonl([TEXTS[0].replace("\n", "\r\n"), None, " ", *TEXTS[1:]]).replace("\n", "\r\n\r\n")
    files = {"a.jsonl": lines, "b.json.gz": gzip.compress(lines), "c.JSONL.bz2": bz2.compress(lines), "d.jsonl": untidy}
    files |= {
        "e.ndjson.xz": lzma.compress(lines),
        "f/a.txt": TEXTS[0],
        "f/b/c.txt.gz": gzip.compress(TEXTS[1].encode()),
    }
    put(tmp_path, files | {"f/d": TEXTS[2], "f/empty.txt": ""})
    parquet.write_table(pyarrow.table({"n": range(4), "text": [*TEXTS, None]}), tmp_path / "g.parquet", 2)
    corpora = [read(path) for path in tmp_path.iterdir()]
    assert len(corpora) == 7 and len({corpus.fingerprint for corpus in corpora}) == 1
    assert sides(corpora[0]) == [TEXTS, []]
    assert isinstance(corpora[0].training, np.memmap)
    assert whole(put(tmp_path, {"h.jsonl": jsonl(TEXTS, "body")}) / "h.jsonl", text_field="body") == TEXTS


@pytest.mark.parametrize("field", ["text", "Text", "review"])
@pytest.mark.parametrize("dialect", [{}, {"delimiter": ";"}, {"delimiter": "\t"}, {"quoting": csv.QUOTE_ALL}])
def test_a_table_gives_its_text_column(field, dialect, tmp_path):
    texts, table = [*TEXTS, 'He said "no", twice; really', " padded "], io.StringIO()
    csv.writer(table, **dialect).writerows([["id", field, ""], *([n, x, ""] for n, x in enumerate(texts)), ["", ""]])
    files = {"a.csv": table.getvalue(), "b/b.csv.gz": gzip.compress(("\ufeffsep=;\n" + table.getvalue()).encode())}
    put(tmp_path, files)
    assert whole(tmp_path / "a.csv") == whole(tmp_path / "b") == texts


@pytest.mark.parametrize("title", ["Reviews of May\n\n", "Reviews,\n# Exported: 2024-05-31,\n,\n"])
def test_a_title_above_the_header_is_skipped(title, tmp_path):
    put(tmp_path, {"a.csv": f"{title}id,text\n1,Very good\n", "b.csv": 'text\n"prompt, and kind"\n'})
    assert (whole(tmp_path / "a.csv"), whole(tmp_path / "b.csv")) == (["Very good"], ["prompt, and kind"])


@pytest.mark.parametrize("kind", ["byte", "char"])
def test_without_an_end_token_a_line_break_parts_documents(kind, tmp_path):
    assert sides(read(put(tmp_path, {"a.jsonl": jsonl(["ab", "cd"])}), kind))[0] == ["ab\ncd"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n', r"a.jsonl, line 3: not JSON"),
        (
            "a.jsonl",
            '{"text": "a"}\n{"body": "b"}',
            r"a.jsonl, line 2: no field \"text\" among \['body'\].*--text-field",
        ),
        ("a.jsonl", '{"text": ["a"]}', r"a.jsonl, line 1: \"text\" holds \['a'\]"),
        ("a.jsonl", '{"text": "a\\ud83d"}', "a.jsonl, line 1: .* half of a character"),
        ("a.jsonl", "[" * 9999, "a.jsonl, line 1: not JSON"),
        ("a.jsonl", jsonl(["a" * 20000]), "a.jsonl, line 1: longer than"),
        ("a.jsonl", jsonl(["a"]).encode("utf-16-le"), "NUL bytes.*--encoding"),
        ("a.json", '["a"]', "a.json, line 1: item 1: each record must be one JSON object"),
        ("a.json", '[\n{"text": "a"},\n{"text": b}]', "a.json, line 3: not JSON"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n', "a.csv, line 4: 3 cells"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "a.csv, line 2: unexpected end"),
        ("a.csv", "Reviews,\nid,body\n1,a b\n", "a.csv, line 2: .* first row must name the columns"),
        ("a.csv", "1,Good cat\n2,Bad dog\n", 'no field "text"'),
        ("a.csv", "title,body\nA cat,It sat\n", "--text-field"),
        ("a.xlsx", "text", "Unpack or convert"),
        ("a.jsonl", jsonl(["", None]), "a.jsonl is empty"),
        ("a.txt.gz", gzip.compress(b"text " * 99, mtime=0)[:-9], "a.txt.gz is cut short"),
        ("a.txt.gz", "text", "a.txt.gz is .* not a .gz file"),
        ("a.txt", b"a" * 1_500_000 + b"\xe9 ", r"a.txt is not UTF-8 text \(at byte 1500000\)"),
        ("a.parquet", "text", "a.parquet is .* not Parquet"),
        ("a.jsonl.zst", "text", "not a .zst file"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_fault_is_named_with_its_place(name, content, message, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "LONGEST_LINE", 20000)
    with pytest.raises(ValueError, match=message):
        read(put(tmp_path, {name: content}) / name, "byte")


def test_options_that_do_not_fit_the_files_are_refused(tmp_path, corpus, monkeypatch):
    parquet.write_table(pyarrow.table({"body": ["a"], "n": [1]}), table := tmp_path / "a.parquet")
    with pytest.raises(ValueError, match=r"no field \"text\" among \['body', 'n'\]"):
        read(table)
    with pytest.raises(ValueError, match='row 1: "n" holds 1'):
        read(table, text_field="n")
    with pytest.raises(ValueError, match="would be read as plain text"):
        read(corpus, text_field="body")
    with pytest.raises(ValueError, match="both for training and for validation"):
        read(tmp_path, val=tmp_path)
    with pytest.warns(UserWarning, match="shard looks like JSON lines"):
        read(put(tmp_path, {"shard": jsonl(["a"])}) / "shard")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ValueError, match="pip install"):
        read(table, text_field="body")


def test_a_folders_junk_is_left_out_and_named(tmp_path, monkeypatch):
    wanted = {"a.txt": "a", "code/b.py": "b", "train.jsonl": jsonl(["c"])}
    unsaid = {".git/config": "x", "._a.txt": "x", "__pycache__/b.pyc": "x", "out/notes.txt": "x"}
    said = {"README.md": "x", "a.txt~": "x", "cover.png": b"\x89PNG\0", "index.csv": "x", "paper.pdf": "%PDF"}
    said |= {"info.json": '{\n"a": 1}', "test.jsonl": jsonl(["x"])}
    put(tmp_path, wanted | unsaid | said | {"older/model.safetensors": "x", "older/tokenizer.txt": "x"})
    monkeypatch.setenv("RUSTINGBRAIN_TOKEN_CACHE", str(tmp_path / "cache"))
    for _ in range(2):
        with pytest.warns(UserWarning, match="Left out") as caught:
            assert sides(read(tmp_path, exclude=tmp_path / "out"))[0] == ["a", "b", "c"]
        assert all(name in str(caught[0].message) for name in [*said, "older"])
    assert whole(tmp_path / "README.md") == ["x"]
    with pytest.raises(ValueError, match=r"no text, .* file in .*cover.png \(binary\)"):
        read(put(tmp_path / "pictures", {"cover.png": b"\0"}))


@pytest.mark.parametrize("content", ["café".encode("cp1252"), "text".encode("utf-16"), "text".encode("utf-16-le")])
def test_text_in_another_encoding_is_an_error_and_not_a_gap(content, tmp_path):
    with pytest.raises(ValueError, match=r"b\.txt .*--encoding"):
        read(put(tmp_path, {"a.txt": "a", "b.txt": content}))


@pytest.mark.skipif(os.name != "posix", reason="links and named pipes")
def test_links_are_followed_once_and_a_pipe_is_refused(tmp_path):
    put(tmp_path, {"in/a.txt": "a", "elsewhere/b.txt": "b"})
    for name, target in {"b": "../elsewhere", "c.txt": "a.txt", "loop": "."}.items():
        (tmp_path / "in" / name).symlink_to(target)
    assert whole(tmp_path / "in") == ["a", "b"]
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="is a pipe"):
        read(tmp_path / "pipe")


def test_a_few_files_each_give_their_end(tmp_path):
    corpus = read(put(tmp_path, {"a.txt": "012345678é", "b.txt": "ab"}), val_fraction=0.3)
    assert sides(corpus) == [["0123456", "ab"], ["78é"]]
    assert corpus.bytes_per_token == 4 / len(corpus.validation)


def test_many_documents_are_sampled_across_all_files_and_copies_stay_together(tmp_path):
    shards = [[f"shard {shard} document {i}" for i in range(300)] for shard in range(4)]
    put(tmp_path, {f"{i}.jsonl": jsonl(shard * 2) for i, shard in enumerate(shards)})
    training, validation = sides(read(tmp_path, val_fraction=0.1))
    assert sorted(training + validation) == sorted(each for shard in shards for each in shard * 2)
    assert not set(training) & set(validation)
    assert len(validation) == pytest.approx(240, abs=6)
    assert all(15 <= len(set(shard) & set(validation)) <= 45 for shard in shards)
    assert sides(read(tmp_path, "byte", 0.1))[1] == ["\n".join(validation)]


def test_a_long_document_among_many_gives_its_end_and_so_do_copies_of_one(tmp_path):
    long = "ab " * 1_000_000
    corpus = read(put(tmp_path / "a", {"a.txt": long, "b.jsonl": jsonl(map("x{}".format, range(200)))}), "byte", 0.4)
    assert bytes(corpus.training).startswith(long[:1_800_000].encode() + b"\nx")
    assert bytes(corpus.validation).startswith(long[1_800_000:].encode() + b"\nx")
    assert sides(read(put(tmp_path / "b", {"a.jsonl": jsonl(["abcde"] * 200)}), val_fraction=0.2))[1] == ["e"] * 200


def test_val_replaces_the_fraction_and_reaches_neither_training_nor_the_tokenizer(tmp_path, story):
    put(tmp_path, {"a.txt": story, "held/b.txt": "zebra " * 999})
    corpus = read(tmp_path, val_fraction=0.5, val=tmp_path / "held")
    assert sides(corpus) == sides(read(tmp_path / "a.txt", val=tmp_path)) == [[story], ["zebra " * 999]]
    assert corpus.tokenizer.inner.get_vocab() == Tokenizer.bpe([story], 300).inner.get_vocab()


def test_the_sample_for_bpe_is_bounded_and_spread(monkeypatch):
    monkeypatch.setattr(bpe_sample, "MAX_CHARACTERS", 100_000)
    texts = [f"word {i:4} " * 100 for i in range(1000)]
    chosen = bpe_sample.bpe_sample(texts, 1_000_000)
    assert chosen == bpe_sample.bpe_sample(texts, 1_000_000)
    assert np.histogram([texts.index(each) for each in chosen], 4, (0, 1000))[0] == pytest.approx([25] * 4, abs=1)
    monkeypatch.setattr(bpe_sample, "MAX_DISTINCT_BYTES", 10_000)
    chosen = bpe_sample.bpe_sample(["".join(random.Random(0).choices("acgt", k=100_000))], 100_000)
    assert sum(map(len, chosen)) < 50_000 and max(map(len, chosen)) == 256


def _tokenizer(splitter, learn_from, normalizer=None, added=()):
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.normalizer, inner.pre_tokenizer = normalizer, splitter
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=600, show_progress=False, special_tokens=list(added))
    inner.train_from_iterator([learn_from], trainer)
    return Tokenizer(inner)


_GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
_DIGITS = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), _GPT2])
KINDS = {
    "ours": (True, lambda text: Tokenizer.bpe([text], 600)),
    "byte": (True, lambda text: Tokenizer.byte()),
    "char": (True, lambda text: Tokenizer.char([text])),
    "gpt-2": (True, lambda text: _tokenizer(_GPT2, text)),
    "digits apart": (True, lambda text: _tokenizer(_DIGITS, text, normalizers.NFC())),
    "prefix space": (False, lambda text: _tokenizer(pre_tokenizers.ByteLevel(add_prefix_space=True), text)),
    "metaspace": (False, lambda text: _tokenizer(pre_tokenizers.Metaspace(), text)),
    "tokens with spaces": (False, lambda text: _tokenizer(_GPT2, text, added=["' "])),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_corpus_gets_the_ids_that_the_library_gives_the_whole_text(kind, tmp_path, monkeypatch):
    bits = [
        *" \n\t'./1_-(\"\u00b2\u4e2d\uff0c\xa0\u3000\x1c\x85\u0301",
        " ",
        " ",
        "s",
        "The",
        "ll",
        "2345",
        END,
        *SCRIPTS.values(),
    ]
    content = "".join(random.Random(0).choices(bits, [30 / len(bit) for bit in bits], k=25000)).replace("\r", "")
    by_word, make = KINDS[kind]
    tokenizer = make(content[:20000] + "".join(bits))
    assert bool(words.exact_rules(tokenizer)) == by_word
    assert len(list(pieces([content]))) > 1
    monkeypatch.setattr(words, "_MAX_BYTES", 0)
    monkeypatch.setattr("rustingbrain.data.corpus.token_files._BATCH_BYTES", 1)
    found = read(put(tmp_path, {"a.txt": content}), tokenizer).training
    np.testing.assert_array_equal(found, tokenizer.inner.encode(content).ids)


@pytest.mark.parametrize("unit", ["word ", "中文\uff0c", "a", " "])
def test_text_without_line_breaks_or_spaces_is_cut_the_same_however_it_arrives(unit, story, tmp_path):
    content = unit * (70_000 // len(unit))
    found = list(pieces([content]))
    assert found == list(pieces(content[start : start + 999] for start in range(0, len(content), 999)))
    assert max(len(piece.text) for piece in found) <= 1 << 15
    tokenizer = Tokenizer.bpe([story, unit * 9], 300)
    assert tokenizer.decode(tokenizer.encode(content)) == content
    assert sides(read(put(tmp_path, {"a.txt": content + "."}), tokenizer))[0] == [content + "."]


def test_memory_does_not_grow_with_a_file_that_is_one_line(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("rustingbrain.data.corpus.token_files._BATCH_BYTES", 1 << 16)
    peaks = []
    for megabytes in (5, 15):
        (tmp_path / "a.txt").write_text(("a" * 499 + " ") * 2000 * megabytes)
        tracemalloc.start()
        assert len(read(tmp_path / "a.txt", "byte", progress=True).training) == megabytes * 10**6
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert ("100%" in capsys.readouterr().err) == (megabytes * 10**6 > corpus_module.LARGE)
    assert peaks[1] < peaks[0] + 3e6


@pytest.mark.parametrize(("size", "dtype"), [(256, np.uint8), (257, np.uint16), (65537, np.uint32)])
def test_the_largest_id_does_not_overflow(size, dtype, tmp_path):
    tokenizer = Tokenizer(tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": size - 1}, [])))
    found = read(put(tmp_path, {"a.txt": "ab"}), tokenizer).training
    assert (found.tolist(), found.dtype) == ([0, size - 1], dtype)

import errno
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rustingbrain import Tokenizer
from rustingbrain.data.corpus import prepare as corpus_module
from rustingbrain.data.corpus import sources, token_files
from rustingbrain.data.corpus.prepare import Corpus

STOPS_HALFWAY = """
import sys
from rustingbrain.data.corpus.prepare import Corpus
from rustingbrain.data.corpus import token_files
token_files._Stream.finish = lambda stream: (print(flush=True), sys.stdin.read())
Corpus.read(sys.argv[1], "byte", 256, 0.1)
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RUSTINGBRAIN_TOKEN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def counted(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: (calls.append(1), function(*arguments))[1])
    return calls


@pytest.fixture
def writes(monkeypatch):
    return counted(monkeypatch, token_files, "write")


def read(path, tokenizer="byte", val_fraction=0.1, vocab_size=300, **options):
    return Corpus.read(path, tokenizer, vocab_size, val_fraction, **options)


def entries(cache):
    return [path for path in cache.glob("tokens-*") if path.is_dir()]


def text_of(corpus):
    return (bytes(corpus.training) + bytes(corpus.validation)).decode()


@pytest.mark.parametrize("kind", ["bpe", "byte", "char"])
def test_moved_files_and_the_stored_tokenizer_meet_the_same_entry(kind, corpus, tmp_path, writes):
    first = read(corpus, kind)
    first.tokenizer.save(tmp_path)
    moved = shutil.copy(corpus, tmp_path / "moved.txt")
    assert {read(moved, tokenizer).fingerprint for tokenizer in (kind, Tokenizer.load(tmp_path))} == {first.fingerprint}
    assert len(writes) == 1


def test_a_bpe_tokenizer_that_is_learnt_again_is_the_same(corpus, cache):
    first = read(corpus, "bpe").fingerprint
    shutil.rmtree(cache)
    assert read(corpus, "bpe").fingerprint == first


def test_the_fingerprint_follows_the_tokenizer_the_split_and_the_reading(tmp_path):
    (file := tmp_path / "a.jsonl").write_text('{"text": "%s", "b": "other"}' % ("café au lait " * 9), "utf-8")
    choices = [{}, {"val_fraction": 0.2}, {"encoding": "cp1252"}, {"text_field": "b"}, {"tokenizer": "char"}]
    choices += [{"tokenizer": "bpe", "vocab_size": size} for size in (260, 261)]
    assert len({read(file, **options).fingerprint for options in choices}) == len(choices)
    assert read(file, text_field="text").fingerprint == read(file).fingerprint


@pytest.mark.parametrize(
    "large", [False, pytest.param(True, marks=pytest.mark.skipif(os.name == "nt", reason="ctime"))]
)
def test_an_edit_that_keeps_size_and_date_is_noticed(large, corpus, story, monkeypatch):
    monkeypatch.setattr(corpus_module, "LARGE", 0 if large else 1 << 30)
    monkeypatch.setattr(corpus_module, "SETTLED_SECONDS", 0)
    hashes, before = counted(monkeypatch, sources, "content_digest"), corpus.stat()
    assert read(corpus).fingerprint == read(corpus).fingerprint
    assert len(hashes) == (1 if large else 2)
    while corpus.stat().st_ctime_ns == before.st_ctime_ns:
        corpus.write_text(story.upper())
        os.utime(corpus, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert text_of(read(corpus)) == story.upper()


def test_a_file_that_changes_while_it_is_read_is_not_cached(corpus, cache, monkeypatch):
    write = token_files.write
    monkeypatch.setattr(token_files, "write", lambda *arguments: (write(*arguments), corpus.write_text("new")))
    with pytest.raises(ValueError, match=r"story\.txt changed while"):
        read(corpus)
    assert not list(cache.rglob("*.npy"))


def _header(**changes):
    return lambda data: json.dumps(json.loads(data) | changes).encode()


DAMAGE = {
    "cut short": ("training.npy", lambda data: data[:-1]),
    "changed": ("training.npy", lambda data: data[:-1] + b"\xff"),
    "absurd length": ("training.npy", lambda data: data.replace(b",), }" + b" " * 12, b"0" * 12 + b",), }")),
    "other width": ("training.npy", lambda data: data.replace(b"|u1", b"|i1")),
    "no array": ("validation.npy", lambda data: b""),
    "no JSON": ("corpus.json", lambda data: data[:9]),
    "other tokenizer": ("corpus.json", _header(tokenizer="0" * 64)),
    "newer": ("corpus.json", _header(format_version=2)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_refused_and_made_again(damage, corpus, story, cache, writes):
    read(corpus)
    name, change = DAMAGE[damage]
    (file,) = cache.rglob(name)
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(ValueError, match="no usable tokens"):
        token_files.read(file.parent, Tokenizer.byte())
    assert (text_of(read(corpus)), len(writes)) == (story, 2)
    np.testing.assert_array_equal(np.load(file.with_name("training.npy")), read(corpus).training)


def test_zeros_in_a_large_file_are_noticed_and_an_untouched_one_is_not_read(corpus, story, cache, writes, monkeypatch):
    monkeypatch.setattr(token_files, "_ALWAYS_VERIFIED_BYTES", 100)
    read(corpus)
    (file,) = cache.rglob("training.npy")
    with monkeypatch.context() as patch:
        patch.setattr(token_files, "hashlib", None)
        token_files.read(file.parent, Tokenizer.byte())
    before = file.stat()
    time.sleep(0.02)  # past a tick of the file system's clock
    with file.open("r+b") as stream:
        stream.seek(1000)
        stream.write(bytes(100))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (text_of(read(corpus)), len(writes)) == (story, 2)


def test_of_several_readers_one_prepares(corpus, story, writes):
    together = threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: (together.wait(), read(corpus))[1], range(4)))
    assert ({text_of(each) for each in found}, len(writes)) == ({story}, 1)


def test_a_process_waits_for_another_and_takes_over_when_that_is_killed(corpus, story, cache):
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with (
        subprocess.Popen([sys.executable, "-c", STOPS_HALFWAY, corpus], **pipes) as other,
        ThreadPoolExecutor() as pool,
    ):
        try:
            assert other.stdout.readline()
            ours = pool.submit(read, corpus)
            with pytest.raises(TimeoutError):
                ours.result(0.2)
        finally:
            other.kill()
        assert text_of(ours.result()) == story
    assert len(list(cache.rglob("training.npy"))) == 1


def test_a_full_disk_is_explained_and_leaves_nothing(corpus, cache, monkeypatch):
    def full(stream):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(token_files._Stream, "finish", full)
    with pytest.raises(OSError, match=r"no room .* RUSTINGBRAIN_TOKEN_CACHE"):
        read(corpus)
    assert not list(cache.rglob("*.npy"))


def test_a_cache_that_cannot_be_written_is_still_read_and_has_a_stand_in(corpus, story, cache, writes, monkeypatch):
    read(corpus)
    with monkeypatch.context() as patch:
        patch.setattr("rustingbrain.data.corpus.cache._writable", lambda entry: False)
        assert (text_of(read(corpus)), len(writes)) == (story, 1)
    monkeypatch.setenv("RUSTINGBRAIN_TOKEN_CACHE", str(corpus / "below a file"))
    with pytest.warns(UserWarning, match="cannot be written"):
        assert text_of(read(corpus)) == story


def test_old_and_surplus_entries_go_but_not_those_in_use_or_other_files(corpus, cache, writes, monkeypatch):
    in_use = read(corpus, val_fraction=0.1).training[5:]
    (mine := cache / "tokens-of-mine").mkdir()
    read(corpus, val_fraction=0.2)
    for entry in entries(cache):
        os.utime(entry, (time.time() - 31 * 86400,) * 2)
    read(corpus, val_fraction=0.3)
    assert len(entries(cache)) == 3
    read(corpus, val_fraction=0.1)
    assert len(writes) == 3
    del in_use
    monkeypatch.setenv("RUSTINGBRAIN_TOKEN_CACHE_GB", f"{1.5 * corpus.stat().st_size / 1e9:.9f}")
    read(corpus, val_fraction=0.4)
    assert len(entries(cache)) == 3 and mine.is_dir()
    read(corpus, val_fraction=0.1)
    assert len(writes) == 4

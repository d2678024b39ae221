import numpy as np
import pytest
from tokenizers import normalizers

from rustingbrain import Tokenizer
from rustingbrain.data.batches import Batches, prefetched, sample_windows, shuffled, windows
from rustingbrain.data.text import read_texts
from tests.toys import SCRIPTS


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("kind", ["bpe", "bpe on other text", "byte", "char"])
def test_round_trip_also_after_saving(kind, script, story, tmp_path):
    text = SCRIPTS[script]
    tokenizer = {
        "bpe": lambda: Tokenizer.bpe([text * 3], 400),
        "bpe on other text": lambda: Tokenizer.bpe([story], 400),
        "byte": Tokenizer.byte,
        "char": lambda: Tokenizer.char([text]),
    }[kind]()
    tokenizer.save(tmp_path)
    ids = Tokenizer.load(tmp_path).encode(text)
    assert ids.tolist() == tokenizer.encode(text).tolist()
    assert tokenizer.decode(ids) == text
    assert sum(map(tokenizer.n_bytes, ids)) == len(text.encode())


def test_byte_ids_are_the_bytes():
    text = "".join(map(chr, range(0x300))) + SCRIPTS["emoji"]
    assert Tokenizer.byte().encode(text).tolist() == list(text.encode())


def test_bpe_keeps_hindi_words_whole_and_respects_its_size(story):
    assert len(Tokenizer.bpe([SCRIPTS["hindi"] * 5], 1000).encode(" दुनिया")) == 1
    assert [Tokenizer.bpe([story], size).vocab_size for size in (256, 257, 280)] == [256, 257, 280]


def test_long_text_is_encoded_as_if_in_one_piece(story):
    text = (story + "\n".join(SCRIPTS.values())) * 4
    tokenizer = Tokenizer.bpe([text], 500)
    assert tokenizer.encode(text).tolist() == tokenizer.inner.encode(text).ids


def test_a_tokenizer_that_marks_the_start_of_a_text_marks_it_once(story):
    inner = Tokenizer.char([story, "▁"]).inner
    inner.normalizer = normalizers.Prepend("▁")
    assert Tokenizer(inner).encode(story * 3).tolist() == inner.encode(story * 3).ids


def test_an_unknown_character_is_named():
    with pytest.raises(ValueError, match=r"'é' \(U\+00E9\)"):
        Tokenizer.char(["abc"]).encode("abé")


@pytest.mark.parametrize(
    ("saved", "encoding"),
    [("\ufeffcafé\r\nb\r\n", "utf-8"), ("café\rb\r", "utf-8"), ("café\r\nb\r\n", "utf-16"), ("café\nb\n", "cp1252")],
)
def test_marks_and_line_ends_do_not_change_the_text(saved, encoding, tmp_path):
    (tmp_path / "a.txt").write_bytes(saved.encode(encoding))
    assert read_texts(tmp_path / "a.txt", encoding) == ["café\nb\n"]


def test_an_epoch_repeats_no_token_and_batches_depend_on_the_step_alone():
    batches = Batches(np.arange(131), batch_size=4, seq_len=10, seed=[0])
    late = batches(7)
    inputs, targets = (np.concatenate(parts) for parts in zip(*map(batches, range(3)), strict=True))
    assert len(np.unique(inputs)) == inputs.size == 120
    np.testing.assert_array_equal(targets, inputs + 1)
    np.testing.assert_array_equal(batches(7), late)
    assert Batches(np.arange(11), 2, 10, [0])(5)[1].tolist() == [list(range(1, 11))] * 2


def test_windows_predict_each_token_once():
    inputs, targets = windows(np.arange(6), 3)
    assert (inputs.tolist(), targets.tolist()) == ([[0, 1, 2], [3, 4, 0]], [[1, 2, 3], [4, 5, -100]])


@pytest.mark.parametrize("n", [1, 17, 1024, 1025, 5000])
def test_shuffled_is_a_permutation(n):
    keys = np.random.default_rng(n).integers(1 << 64, size=8, dtype=np.uint64)
    assert sorted(shuffled(np.arange(n), n, keys)) == list(range(n))


def test_long_epochs_are_whole_mixed_and_differ_by_seed_and_epoch():
    tokens = np.arange(3001 * 4, dtype=np.uint16)
    epochs = [Batches(tokens, 3000, 4, [seed])(step)[0][:, 0] for seed, step in [(0, 0), (0, 1), (1, 0)]]
    assert all(starts.dtype == np.int32 and set(np.diff(np.sort(starts))) == {4} for starts in epochs)
    assert np.abs(np.corrcoef([*epochs, np.roll(epochs[0], 1), np.arange(3000)]) - np.eye(5)).max() < 0.08


def test_a_hundred_billion_tokens_take_no_memory():
    tokens = np.broadcast_to(np.uint16(7), 10**11)
    assert (Batches(tokens, 4, 8, [0])(10**9)[0] == 7).all()
    assert sample_windows(tokens, 8, 800)[1].shape == (100, 8)


def test_prefetched_batches_are_the_same_in_any_order():
    batches = Batches(np.arange(500), 3, 10, [0])
    with prefetched(batches) as batch:
        for step in [*range(1000, 1050), 3, 1001, 1001]:
            np.testing.assert_array_equal(batch(step), batches(step))


@pytest.mark.parametrize(("most", "stride"), [(10, 11), (50, 3), (109, 2), (110, 1), (999, 1)])
def test_sampled_windows_are_evenly_spaced(most, stride):
    tokens = np.arange(105)
    np.testing.assert_array_equal(sample_windows(tokens, 10, most), np.array(windows(tokens, 10))[:, ::stride])

"""`finetune`, from files to a model that answers as it was taught."""

import gzip
import json
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import rustingbrain as rb
from rustingbrain.data.examples.reader import ExampleReader, split_examples
from rustingbrain.formats import checkpoints

from .toys import DENSE, MOE

CONFIG = replace(DENSE, vocab_size=300, max_seq_len=96)
IDS = np.arange(64)[None]
SOUNDS = {"cat": "purr", "dog": "woof"}
WORDS = ["the", "a", "my", "one", "your", "that"]


def chat(*turns):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]


CHATS = [{"messages": chat(f"{word} {animal}", sound)} for word in WORDS for animal, sound in SOUNDS.items()]
PAIRS = [
    {"prompt": f"{word} {animal}:", "completion": f" {sound}"} for word in WORDS for animal, sound in SOUNDS.items()
]


def write(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")
    return name


@pytest.fixture(scope="module")
def tokenizer(story):
    return rb.Tokenizer.bpe([story], CONFIG.vocab_size)


@pytest.fixture(autouse=True)
def base(tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lm = rb.TransformerLm(CONFIG, "cpu")
    lm.tokenizer, weights = tokenizer, lm.state_dict()
    # A frozen head at its starting scale can hardly prefer one token to another.
    lm.load_state_dict(weights | {"embedding.weight": 4 * weights["embedding.weight"]})
    lm.save("base")
    return lm


def finetune(*arguments, **settings):
    return rb.finetune(*arguments, progress=False, **settings)


def learnt(tokenizer, record, seq_len=96):
    """The example's text, with what is learnt in brackets."""
    reader = ExampleReader(tokenizer, seq_len)
    ((inputs, targets),) = reader.read([("here", record)]).kept
    assert np.array_equal(targets[:-1][targets[:-1] >= 0], inputs[1:][targets[:-1] >= 0])
    pieces = [tokenizer.decode([token]) for token in (*inputs, targets[-1])]
    marked = (f"[{text}]" if target >= 0 else text for text, target in zip(pieces, [-100, *targets], strict=True))
    return "".join(marked).replace("][", "")


def test_only_answers_and_their_end_markers_are_learnt(tokenizer):
    turns, end = chat("the cat", "sat", "a dog", "ran", "and then"), "<|endoftext|>"
    system = [{"role": "system", "content": "Be a cat"}]
    wanted = f"User:\nthe cat\nAssistant:\n[sat{end}]\nUser:\na dog\nAssistant:\n[ran{end}]"
    assert learnt(tokenizer, {"messages": system + turns, "id": 7}) == "System:\nBe a cat\n" + wanted
    assert learnt(tokenizer, {"prompt": turns[:3], "completion": turns[3:4]}) == wanted.replace(
        f"[sat{end}]", f"sat{end}"
    )
    assert (
        learnt(tokenizer, {"prompt": "the cat", "completion": f" sat{end}", "messages": None}) == f"the cat[ sat{end}]"
    )
    # A token would span the two, which generation from this prompt could never produce.
    assert learnt(tokenizer, {"prompt": "the ca", "completion": "t sat"}) == f"the ca[t sat{end}]"


def test_training_sees_the_ids_that_generation_does_with_one_start_token(tokenizer):
    from tokenizers import Tokenizer, processors

    inner = Tokenizer.from_str(tokenizer.inner.to_str())
    inner.post_processor = processors.TemplateProcessing("<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)])
    reader = ExampleReader(rb.Tokenizer(inner), 96)
    talk, pair = reader.read(enumerate([CHATS[0], PAIRS[0]])).kept
    prompts = reader.tokenizer.encode_chat(CHATS[0]["messages"][:1]), reader.tokenizer.encode_prompt(PAIRS[0]["prompt"])
    for (inputs, targets), prompt in zip((talk, pair), prompts, strict=True):
        np.testing.assert_array_equal(inputs[: np.argmax(targets >= 0) + 1], prompt)
        assert np.flatnonzero(inputs == 0).tolist() == [0]


@pytest.mark.parametrize("flags", [[], ["--merge", "--rank", 8], ["--full"]], ids=["lora", "merged", "full"])
def test_the_command_teaches_a_model_to_chat(run, flags):
    write("chats.jsonl", CHATS[:-2] * 4)
    report = json.loads(
        run("finetune", "base", "chats.jsonl", "--out", "out", "--epochs", 25, "--lr", 5e-3, "--json", *flags).out
    )
    assert report["examples"] + report["held_out"] == 40 and report["truncated"] == report["dropped"] == 0
    assert Path("out/adapter_config.json").exists() == (not flags) != Path("out/config.json").exists()
    lm = rb.load("out")
    assert [lm.chat(chat(f"that {animal}"), temperature=0) for animal in SOUNDS] == list(SOUNDS.values())


def test_a_model_with_experts_and_no_folder_is_tuned_in_place_and_saved_whole(tokenizer):
    lm = rb.TransformerLm(replace(MOE, vocab_size=300), "cpu", "float32")
    lm.tokenizer = tokenizer
    assert finetune(lm, iter(PAIRS), "out", steps=120, lr=5e-3, val_fraction=0).model is lm
    for model in (lm, rb.load("out", "cpu", "float32")):
        assert model.generate(["my cat:", "a dog:"], 20, temperature=0) == [" purr", " woof"]


@pytest.mark.parametrize("lora", [True, False])
def test_plain_text_as_a_file_or_as_records(lora, story, corpus, base):
    write("story.jsonl", [{"text": line} for line in story.splitlines()])
    before = base.evaluate(corpus)["loss"]
    for data in (corpus, "story.jsonl"):
        result = finetune("base", data, lora=lora, epochs=2, batch_size=2, lr=2e-3)
        assert not result.counts and result.model.evaluate(corpus)["loss"] < before - 0.5


@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("opened", [False, True], ids=["by path", "open model"])
def test_an_interrupted_run_resumes_to_the_same_bits(lora, opened, monkeypatch):
    data, settings, step = write("pairs.jsonl", PAIRS), dict(lora=lora, epochs=4, batch_size=4), rb.Trainer.step
    unbroken = finetune("base", data, **settings).model.logits(IDS)

    def interrupted(trainer, *batch):
        if trainer.steps == 3:
            signal.raise_signal(signal.SIGINT)
        return step(trainer, *batch)

    with monkeypatch.context() as patch:
        patch.setattr(rb.Trainer, "step", interrupted)
        stopped = finetune(rb.load("base") if opened else "base", data, "out", **settings)
    assert stopped.history.steps == 4
    with pytest.warns(UserWarning, match="has not finished"):
        np.testing.assert_equal(rb.load("out").logits(IDS), stopped.model.logits(IDS))
    with pytest.raises(ValueError, match="--batch-size is 2"):
        finetune(out="out", resume=True, batch_size=2)
    finetune(rb.load("base") if opened else None, out="out", resume=True)
    np.testing.assert_equal(rb.load("out").logits(IDS), unbroken)


def test_a_finished_run_takes_more_epochs_and_its_adapter_more_data():
    data = write("pairs.jsonl", PAIRS)
    first = finetune("base", data, "out", epochs=4, rank=4, lr=5e-3).history
    longer = finetune(out="out", resume=True, epochs=12).history
    assert longer.steps > 2 * first.steps and longer.losses[: first.steps] == first.losses
    assert finetune("out", data, "again", steps=1).history.losses[0] < first.losses[0] - 0.5
    assert json.loads(Path("again/adapter_config.json").read_text())["base_model_name_or_path"] == str(
        Path("base").absolute()
    )
    assert finetune("out", data, "whole", steps=1, lora=False).history.losses[0] < first.losses[0] - 0.5
    with pytest.raises(ValueError, match="leave --rank out"):
        finetune("out", data, rank=8)


def test_a_run_on_a_checkpoint_outlives_it():
    finetune("base", PAIRS, "run", steps=2, lora=False)
    tuned = finetune("run/checkpoints/step-0000002", PAIRS, "out", steps=2, precision="float32").model
    shutil.rmtree("run")
    np.testing.assert_allclose(rb.load("out", precision="float32").logits([[1, 2]]), tuned.logits([[1, 2]]), atol=1e-5)


def test_a_base_stored_in_float32_is_frozen_in_the_precision_of_the_run():
    lm = finetune("base", PAIRS, "out", steps=2, precision="bfloat16").model
    assert {p.value.itemsize for p in lm.parameters().values() if p.is_matrix and not p.trainable} == {2}
    np.testing.assert_array_equal(rb.load("out", precision="bfloat16").logits([[1, 2]]), lm.logits([[1, 2]]))


def test_recomputation_and_muon_take_an_adapter():
    runs = [finetune("base", PAIRS, steps=6, optimizer="muon", lr=1e-2, recompute=n).history.losses for n in (0, 2)]
    assert runs[0] == runs[1] and runs[0][-1] < runs[0][0] - 0.2


def test_over_long_examples_are_counted_and_never_learn_to_stop_early(tokenizer):
    long_answer, long_prompt = (
        {"prompt": "a", "completion": " cat" * 30},
        {"prompt": "a" + " cat" * 30, "completion": " sat"},
    )
    write("data.jsonl", [*PAIRS, long_answer, long_prompt, long_prompt])
    told = r"3 of 15 examples .* 16 tokens: 1 cut short \(first: .*line 13\) and 2 left out.*line 14.*--seq-len 32"
    with pytest.warns(UserWarning, match=told):
        counts = finetune("base", "data.jsonl", steps=1, seq_len=16, val_fraction=0).counts
    assert counts == {"examples": 13, "held_out": 0, "truncated": 1, "dropped": 2}
    assert learnt(tokenizer, long_answer, 3) == "a[ cat cat cat]"
    with pytest.raises(ValueError, match="No example in the data reaches an answer within 16"):
        finetune("base", [long_prompt], seq_len=16)


def test_copies_of_an_example_stay_on_one_side_of_the_split(tokenizer):
    examples = ExampleReader(tokenizer, 96).read(enumerate(PAIRS * 3)).kept
    training, validation = ({x.digest for x in side} for side in split_examples(examples, 0.25))
    assert (len(training), len(validation)) == (9, 3) and not training & validation
    assert {x.digest for x in split_examples(examples[::-1], 0.25)[1]} == validation


def test_val_is_measured_on_its_answers_alone():
    result = finetune("base", PAIRS, steps=1, val=write("val.jsonl", PAIRS[:1]), precision="float32")
    lm, n = result.model, len(result.model.tokenizer.encode(PAIRS[0]["prompt"]))
    ids = lm.tokenizer.encode("the cat: purr<|endoftext|>")
    logits = lm.logits(ids[None, :-1])[0, n - 1 :]
    wanted = np.mean(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(logits)), ids[n:]])
    assert result.history.val_loss == pytest.approx(wanted, abs=1e-5) and result.counts["examples"] == len(PAIRS)


def test_files_as_people_save_them_train_alike():
    text = Path(write("clean.jsonl", CHATS)).read_text()
    Path("windows.JSONL").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n\r\n").encode())
    Path("misnamed.txt").write_text(text.rstrip())
    Path("folder").mkdir()
    Path("folder/part.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    sources = "clean.jsonl", "windows.JSONL", "misnamed.txt", "folder", CHATS
    assert len({tuple(finetune("base", data, steps=2).history.losses) for data in sources}) == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "a", "completion": "b"', "not JSON"),
        ('["a", "b"]', "one JSON object"),
        ('{"ask": "a", "tell": "b"}', r"\['ask', 'tell'\]"),
        ('{"prompt": "a", "completion": 4}', '"completion" must be text'),
        ('{"prompt": "", "completion": "b"}', '"prompt" is empty'),
        ('{"prompt": "a", "completion": ""}', '"completion" is empty'),
        (r'{"prompt": "a \ud83d", "completion": "b"}', "half of a character"),
        ('{"messages": "hello"}', '"messages" is not JSON'),
        ('{"messages": [{"role": "cat", "content": "a"}]}', "role 'cat'"),
        (json.dumps({"messages": chat("a")}), "no message of the assistant's"),
        (json.dumps({"prompt": chat("a", "b"), "completion": chat("c")}), "completion has no message"),
        (json.dumps({"messages": [turn | {"weight": 0.5} for turn in chat("a", "b")]}), "weight"),
    ],
)
@pytest.mark.parametrize("n_before", [0, 2])
def test_a_malformed_line_is_reported_by_its_number(line, message, n_before):
    Path("data.jsonl").write_text((json.dumps(PAIRS[0]) + "\n") * n_before + "\n" + line + "\n")
    with pytest.raises(ValueError, match=f"data.jsonl, line {n_before + 2}: .*{message}"):
        finetune("base", "data.jsonl", "out", backend="numpy")
    assert not Path("out").exists()


def test_mistakes_are_refused_before_training(run, corpus):
    data = write("pairs.jsonl", PAIRS)
    Path("pairs.csv").write_text("prompt,completion\na,b,c\n")
    Path("empty.jsonl").touch()
    refusals = {
        "holds the model to start from": ["base", data, "--out", "base", "--overwrite"],
        "already holds a model": ["base", data, "--out", "base"],
        "--rank is for an adapter": ["base", data, "--out", "out", "--full", "--rank", 4],
        "targets names 'query'": ["base", data, "--out", "out", "--targets", "query"],
        "one kind or the other": ["base", data, corpus, "--out", "out"],
        "line 2: 3 cells": ["base", "pairs.csv", "--out", "out"],
        "is empty": ["base", "empty.jsonl", "--out", "out"],
        "past the model's max_seq_len": ["base", data, "--out", "out", "--seq-len", 97],
        "epochs must be": ["base", data, "--out", "out", "--epochs", 0],
        "Give a model and the data": ["base", "--out", "out"],
        "--out": ["base", data],
    }
    for message, arguments in refusals.items():
        assert message in run("finetune", *arguments, code=1).err
    assert not Path("out").exists() and rb.load("base").adapter_config is None
    with pytest.raises(ValueError, match="trained whole"):
        finetune(rb.load("base", quantize="int8"), data, lora=False)
    with pytest.raises(ValueError, match=r"'epoch'.*epochs"):
        finetune("base", data, epoch=2)


CALL = {"type": "function", "function": {"name": "pet", "arguments": '{"animal": "cat"}'}}
CALLS = [{"messages": [*chat(f"{word} cat"), {"role": "assistant", "tool_calls": [CALL]}]} for word in WORDS]
DROPS_CALLS = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
DROPS_CALLS += "{{ 'assistant: ' * add_generation_prompt }}"


def test_a_template_that_drops_calls_is_refused_and_another_can_be_given(run, base):
    base.tokenizer = base.tokenizer.for_chat(DROPS_CALLS)
    base.save("base")
    command = "finetune", "base", write("calls.jsonl", CALLS), "--out", "tuned", "--steps", 2
    assert "--chat-template" in run(*command, code=1).err
    run(*command, "--chat-template", "default")
    assert "tool_call" in rb.load("tuned").tokenizer.chat_template
    Path("own.jinja").write_text(base.tokenizer.for_chat("default").chat_template + "{# mine #}")
    run(*command, "--overwrite", "--chat-template", "own.jinja")
    Path("own.jinja").unlink()
    run("finetune", "--out", "tuned", "--resume", "--steps", 3)
    assert rb.load("tuned").tokenizer.chat_template.endswith("{# mine #}")


def test_a_dry_run_shows_what_is_learnt_and_writes_nothing(run):
    printed = run("finetune", "base", write("calls.jsonl", CALLS[:1]), "--out", "tuned", "--dry-run").out
    call = '<tool_call>\n{"name": "pet", "arguments": {"animal": "cat"}}\n</tool_call>'
    assert printed.endswith(f"User:\nthe cat\nAssistant:\n⟦{call}<|endoftext|>⟧\n")
    assert not Path("tuned").exists()
    assert "⟦" in finetune("base", write("a.jsonl", [{"text": "the cat sat " * 9}]), dry_run=True).preview


@pytest.mark.parametrize("tied", [True, False])
def test_an_end_token_that_pretraining_pushed_down_is_learnt(tokenizer, corpus, tied):
    lm = rb.TransformerLm(replace(CONFIG, tie_embeddings=tied), "cpu", "float32")
    lm.tokenizer = tokenizer
    lm.fit(
        corpus, 150, batch_size=8, seq_len=32, lr=0.01, optimizer="adamw", progress=False
    )  # one text, so no end token
    pairs = [{"prompt": f"The {word}", "completion": " sat"} for word in ("cat", "dog", "mat", "tree")]
    lm.save("pretrained")
    finetune("pretrained", pairs, "tuned", steps=60, lr=0.01, val_fraction=0, precision="float32")
    finetune(data=pairs, out="tuned", resume=True, steps=80)
    tuned = rb.load("tuned", "cpu", "float32")
    assert tuned.adapter_config.tokens["embedding"] == [tokenizer.end_id]
    assert {text.finish_reason for text in tuned.generate([x["prompt"] for x in pairs], 8, temperature=0)} == {"stop"}
    wanted = tuned.logits(IDS)
    tuned.save("merged")
    tuned.merge_adapter()
    for model in (tuned, rb.load("merged", "cpu", "float32")):
        np.testing.assert_allclose(model.logits(IDS), wanted, atol=5e-3)  # the rows move logits by about 10
    assert finetune("merged", pairs, steps=1).model.adapter_config.tokens == {}


def test_a_run_of_the_first_version_resumes_on_corrected_tokens():
    finetune("base", write("chats.jsonl", CHATS), "tuned", steps=2)
    write("chats.jsonl", [{"system": "Be brief."} | record for record in CHATS])  # that version ignored the key
    with pytest.raises(ValueError, match="not what"):
        finetune(out="tuned", resume=True, steps=3)
    progress = Path("tuned/checkpoints/step-0000002/checkpoint.json")
    progress.write_text(progress.read_text().replace('"whole_examples": true,', ""))
    with pytest.warns(UserWarning, match="goes on with the corrected tokens"):
        assert list(finetune(out="tuned", resume=True, steps=3).history.val_losses) == [3]
    assert checkpoints.best(Path("tuned")).step == 3

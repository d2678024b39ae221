"""Examples as other tools write them give the tokens of the plain spelling, and nothing in one is lost."""

import gzip
import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import rustingbrain as rb
from rustingbrain.data.corpus.sources import examples_in
from rustingbrain.data.examples.reader import ExampleReader, split_examples
from rustingbrain.data.text import zstd
from tests.tokenizer_toys import CHATML, INSTRUCTIONS, THINKING, byte_level, written
from tests.toys import DENSE
from tests.tuning import shown, talk

SYSTEM = {"role": "system", "content": "Be brief."}
PLAIN = "System:\nBe brief.\nUser:\nAdd\n2, 3\nAssistant:\n[5</s>]"
ASKED, SAID, BAD = (talk("Add\n2, 3", "5")[:1], talk("", "5")[1:], talk("", "6")[1:])
ADD = {"name": "add", "parameters": {"type": "object"}}
CALL = {"name": "add", "arguments": {"a": 2, "é": 3}}
CALL_AS_TEXT = {"name": "add", "arguments": json.dumps(CALL["arguments"])}
WITH_TOOLS = (
    'System:\n<tools>\n{"name": "add", "parameters": {"type": "object"}}\n</tools>\nUser:\nAdd\n2, 3\nAssistant:\n'
    '[<tool_call>\n{"name": "add", "arguments": {"a": 2, "é": 3}}\n</tool_call></s>]\nTool:\n5\nAssistant:\n[5</s>]'
)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return rb.Tokenizer.load(written(tmp_path_factory.mktemp("tokenizer"), byte_level()))


def sharegpt(*turns):
    return [{"from": role, "value": text} for role, text in zip(turns[::2], turns[1::2], strict=True)]


def calling(call, result=None):
    return [*ASKED, {"role": "assistant", "content": None} | call, result or {"role": "tool", "content": "5"}, *SAID]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [SYSTEM, *ASKED, *SAID]},
        {"system": "Be brief.", "messages": ASKED + SAID},
        {"system": "Be brief.", "messages": json.dumps([SYSTEM, *ASKED, *SAID]), "tools": ""},
        {"conversations": sharegpt("system", "Be brief.", "human", "Add\n2, 3", "gpt", "5")},
        {"system": "Be brief.", "instruction": "Add", "input": "2, 3", "output": "5", "text": "### Instruction"},
        {"System": "Be brief.", "Instruction": "Add", "Context": "2, 3", "Response": "5"},
        {"system_prompt": "Be brief.", "question": "Add\n2, 3", "input": float("nan"), "answer": "5"},
        {"system": "Be brief.", "prompt": "Add\n2, 3", "completion": "5", "label": True},
        {"prompt": [SYSTEM, *ASKED], "chosen": SAID, "rejected": BAD},
        {"prompt": "Add\n2, 3", "chosen": [SYSTEM, *ASKED, *SAID], "rejected": [SYSTEM, *ASKED, *BAD]},
        {"input": {"messages": [SYSTEM, *ASKED]}, "preferred_output": SAID, "non_preferred_output": BAD},
        {"conversations": [SYSTEM, *ASKED], "chosen": sharegpt("gpt", "5")[0], "rejected": sharegpt("gpt", "6")[0]},
        {"messages": [SYSTEM, *ASKED, {"role": "assistant", "content": None, "refusal": "5"}]},
        {
            "messages": [
                SYSTEM,
                {"role": "user", "content": [{"type": "text", "text": "Add\n"}, {"type": "text", "text": "2, 3"}]},
                SAID[0] | {"refusal": None, "annotations": [], "audio": None, "tool_calls": [], "weight": 1},
            ]
        },
    ],
)
def test_spellings_of_a_conversation(tokenizer, record):
    assert shown(tokenizer, record) == [PLAIN]


@pytest.mark.parametrize(
    "record",
    [
        {
            "tools": [{"type": "function", "function": ADD}],
            "parallel_tool_calls": False,
            "messages": calling(
                {"tool_calls": [{"id": "call_1", "type": "function", "function": CALL_AS_TEXT}]},
                {"role": "tool", "tool_call_id": "call_1", "content": [{"type": "text", "text": "5"}]},
            ),
        },
        {
            "functions": [ADD],
            "messages": calling({"function_call": CALL_AS_TEXT}, {"role": "function", "name": "add", "content": "5"}),
        },
        {
            "tools": json.dumps([ADD]),
            "conversations": sharegpt(
                "human", "Add\n2, 3", "function_call", json.dumps(CALL), "observation", "5", "gpt", "5"
            ),
        },
        {
            "tools": [json.dumps({"function": ADD | {"parameters": json.dumps(ADD["parameters"])}})],
            "messages": calling({"tool_calls": [json.dumps({"function": CALL})]}, {"role": "tool", "content": 5}),
        },
        {
            "tools": [{"type": "function"} | ADD],
            "messages": [
                *ASKED,
                {"type": "function_call", "call_id": "c"} | CALL_AS_TEXT,
                {"type": "function_call_output", "call_id": "c", "output": "5"},
                *SAID,
            ],
        },
    ],
)
def test_spellings_of_a_tool_call(tokenizer, record):
    assert shown(tokenizer, record) == [WITH_TOOLS]


@pytest.mark.parametrize("mark", [{"weight": 0}, {"weight": 0.0}, {"train": False}, {"loss": False}, {"masked": True}])
def test_a_marked_answer_is_context_only(tokenizer, mark):
    messages = talk("a", "b", "c", "d")
    messages[1] |= mark
    assert shown(tokenizer, {"messages": messages}) == ["User:\na\nAssistant:\nb</s>\nUser:\nc\nAssistant:\n[d</s>]"]
    assert shown(tokenizer, {"messages": messages[:2]}) == []


@pytest.mark.parametrize("mark", [{"label": False}, {"label": "FALSE"}, {"kto_tag": False}, {"weight": 0}])
def test_a_marked_record_is_left_out(tokenizer, mark):
    assert shown(tokenizer, {"prompt": "a", "completion": " Go away."} | mark) == []
    assert shown(tokenizer, {"messages": ASKED + SAID} | mark) == []


@pytest.mark.parametrize(
    ("record", "wanted"),
    [
        ({"prompt": "a", "chosen": " b", "rejected": " c"}, "a[ b</s>]"),
        ({"chosen": "It is blue.", "rejected": "It is black."}, "It is[ blue.</s>]"),
        ({"prompt": "a", "completions": ["b", "c"], "labels": [True, False]}, "a[\nb]"),
        ({"segments": [{"label": False, "text": "a"}, {"label": True, "text": "b</s>"}]}, "a[b</s>]"),
        ({"messages": talk("", "Hi", "a", "b")[1:]}, "Assistant:\nHi</s>\nUser:\na\nAssistant:\n[b</s>]"),
        (
            {"instruction": "c", "input": "", "output": "d", "history": [["a", "b"]]},
            "User:\na\nAssistant:\n[b</s>]\nUser:\nc\nAssistant:\n[d</s>]",
        ),
        (
            {"messages": talk("a", [{"text": "Hm.", "train": False}, {"text": " Yes"}])},
            "User:\na\nAssistant:\nHm.[ Yes</s>]",
        ),
        (
            {
                "messages": [
                    *ASKED,
                    {
                        "from": "gpt",
                        "value": "a bc d",
                        "train_detail": [{"begin_offset": 1, "end_offset": 3, "train": False}],
                    },
                ]
            },
            "User:\nAdd\n2, 3\nAssistant:\n[a] bc[ d</s>]",
        ),
        (
            {"messages": [ASKED[0] | {"name": "Ada"}, SAID[0] | {"thinking": "Hm"}]},
            "User (Ada):\nAdd\n2, 3\nAssistant:\n[<think>\nHm\n</think>\n\n5</s>]",
        ),
    ],
)
def test_what_is_learnt(tokenizer, record, wanted):
    assert shown(tokenizer, record) == [wanted]


def test_a_records_variables_and_developer_message_reach_the_template(tokenizer):
    template = "{{ mood }}" + CHATML.replace("in messages", "in messages if m.role != 'developer'")
    record = {"messages": [SYSTEM | {"role": "developer"}, *ASKED, *SAID], "chat_template_kwargs": {"mood": "calm"}}
    assert shown(tokenizer.for_chat(template), record)[0].startswith("calm<|im_start|>system\nBe brief.")


@pytest.mark.parametrize(
    ("template", "record", "lost"),
    [
        (CHATML, {"messages": calling({"tool_calls": [CALL]})}, "the tool calls of message 2"),
        (CHATML, {"messages": ASKED + SAID, "tools": [ADD]}, "the tools"),
        (CHATML, {"messages": [*ASKED, SAID[0] | {"reasoning_content": "5"}]}, "the reasoning of message 2"),
        (CHATML.replace("in messages", "in messages[-2:]"), {"messages": talk("a", "a", "a", "a")}, "message 1"),
        (
            CHATML.replace("m.content", "m.content ~ (m.tool_calls or '')"),
            {"messages": ASKED + SAID, "tools": [ADD]},
            "the tools",
        ),
        (
            CHATML.replace("m.role", "('user' if m.role == 'user' else 'assistant')"),
            {"messages": [SYSTEM, *ASKED, *SAID]},
            'role "system"',
        ),
        (INSTRUCTIONS, {"system": "a", "messages": ASKED + SAID}, "Only user and assistant"),
    ],
)
def test_a_template_that_drops_something_is_refused_and_ours_are_not(tokenizer, template, record, lost):
    with pytest.raises(ValueError, match=f"here: .*{lost}.*--chat-template.*chatml"):
        shown(tokenizer.for_chat(template), record)
    for ours, end in ("default", "</s>]"), ("chatml", "<|im_end|>]"):
        (text,) = shown(tokenizer.for_chat(ours), record)
        assert text.endswith(end)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "a", "completion": "b", "label": 0}, "may be a class"),
        ({"instruction": "a", "output": "b", "images": ["a.png"]}, "reads only text"),
        ({"question": "a", "choices": ["x", "y"], "answer": "b"}, "choices"),
        ({"instruction": "a", "output": ""}, '"output" is empty'),
        ({"messages": ASKED + SAID, "tools": "[{"}, '"tools" is not JSON'),
    ],
)
def test_what_cannot_be_read_whole_is_refused(tokenizer, record, message):
    with pytest.raises(ValueError, match=message):
        shown(tokenizer, record)


def test_the_answers_of_one_conversation_stay_on_one_side_of_the_split(tokenizer):
    records = [{"messages": talk(f"a{n}", "b", "c", "d")} for n in range(8)]
    examples = ExampleReader(tokenizer.for_chat(THINKING), 99).read(enumerate(records))
    held = {x.digest for x in split_examples(examples.kept, 0.5, examples.origins)[1]}
    sides = [x.digest in held for x in examples.kept]
    assert len(held) == 8 and sides[::2] == sides[1::2]


RECORDS = [
    {
        "messages": calling({"tool_calls": [{"function": {"name": "add", "arguments": {name: 1}}}]}),
        "tools": [{"name": "add", "parameters": {"properties": {name: {"type": "integer"}}}}],
    }
    for name in ("a", "b")
]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
WRITERS = {
    "a.jsonl.zst": lambda path: path.write_bytes(zstd.compress(LINES.encode())),
    "a.json": lambda path: path.write_text(json.dumps(RECORDS, indent=2)),
    "a.json.gz": lambda path: path.write_bytes(gzip.compress(json.dumps(RECORDS).encode())),
    "a.jsonl": lambda path: path.write_text("\n".join(json.dumps(record, indent=2) for record in RECORDS)),
    "a.txt": lambda path: path.write_text(json.dumps(RECORDS, indent=1)),
    "a.parquet": lambda path: pd.DataFrame(RECORDS).to_parquet(path),
    "a.parquet.gz": lambda path: pd.DataFrame(RECORDS).to_parquet(path, compression="gzip"),
    "b.parquet.gz": lambda path: path.write_bytes(gzip.compress(pd.DataFrame(RECORDS).to_parquet())),
    "a.csv": lambda path: pd.DataFrame(RECORDS).to_csv(path),
    "a.tsv.bz2": lambda path: pd.DataFrame(RECORDS).map(json.dumps).to_csv(path, sep="\t", index=False),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_kind_of_file_gives_the_same_examples(tokenizer, name, tmp_path):
    WRITERS[name](tmp_path / name)
    found = [shown(tokenizer, record) for _, record in examples_in([tmp_path / name], "utf-8", None)]
    assert found == [shown(tokenizer, record) for record in RECORDS]


def test_every_command_reads_what_any_of_them_reads(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chats = [{"messages": talk(f"cat {n}", "purr")} for n in range(40)]
    pd.DataFrame(chats).to_json("chats.jsonl", orient="records", lines=True)
    pd.DataFrame({"title": "A cat", "content": ["purr purr"]}).to_json("notes.jsonl", orient="records", lines=True)
    lm = rb.TransformerLm(replace(DENSE, vocab_size=256, max_seq_len=64), "cpu", "float32")
    lm.fit("chats.jsonl", 150, tokenizer="byte", lr=1e-2, progress=False)
    assert lm.chat(talk("cat 7"), temperature=0) == "purr"
    lm.save("model")

    def measured(*arguments):
        return json.loads(run("eval", "model", *arguments, "--precision", "float32", "--json").out)

    assert measured("notes.jsonl", "--text-field", "content")["tokens"] == 8
    report, nats = measured("chats.jsonl"), []
    for chat in chats:
        ids, is_answer = lm.tokenizer.chat_example(chat["messages"])
        logits = lm.logits(ids[None, :-1])[0].astype(np.float64)
        nats += list((np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(logits)), ids[1:]])[is_answer[1:]])
    assert report["tokens"] == 40 * 5 and report["loss"] == pytest.approx(np.mean(nats), abs=1e-5)

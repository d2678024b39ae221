"""Tunes SmolLM2-135M-Instruct on tool calls in OpenAI's format, and checks the calls that it then writes.

    python -m bench.tool_calls

The requests are filled in from model-written templates. Held-out ones have wordings and values that training lacks.
"""

import json
import random
import re
import tempfile
from pathlib import Path

import rustingbrain as rb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
N_TRAINING, N_HELD_OUT = 300, 100
VALUES = {
    "city": [
        "Lisbon",
        "Oslo",
        "Nairobi",
        "Lima",
        "Osaka",
        "Dublin",
        "Perth",
        "Quebec",
        "Turin",
        "Seoul",
        "Austin",
        "Cairo",
        "Delhi",
        "Bergen",
        "Quito",
        "Hanoi",
    ],
    "name": [
        "Amara",
        "Ben",
        "Chen",
        "Dara",
        "Elif",
        "Farid",
        "Greta",
        "Hugo",
        "Ines",
        "Jonas",
        "Keiko",
        "Luis",
        "Mona",
        "Nils",
        "Omar",
        "Priya",
    ],
    "item": [
        "milk",
        "bread",
        "apples",
        "rice",
        "coffee",
        "soap",
        "eggs",
        "butter",
        "onions",
        "pasta",
        "cheese",
        "tea",
        "lemons",
        "flour",
        "honey",
        "beans",
    ],
    "text": [
        "I am late",
        "see you soon",
        "call me back",
        "dinner is ready",
        "good luck",
        "the train is full",
        "well done",
    ],
    "minutes": list(range(2, 90)),
    "quantity": list(range(2, 13)),
    "day": ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"],
}
REQUESTS = {
    "get_weather": [
        "What will the weather be in {city} on {day}?",
        "Is it going to rain in {city} on {day}?",
        "Give me the {day} forecast for {city}.",
        "Do I need a coat in {city} this {day}?",
        "How warm will {city} be on {day}?",
    ],
    "set_timer": [
        "Set a timer for {minutes} minutes.",
        "Start a {minutes} minute countdown.",
        "Let me know when {minutes} minutes have passed.",
        "I need a timer, {minutes} minutes please.",
        "Ring in {minutes} minutes.",
    ],
    "send_message": [
        'Tell {name} "{text}".',
        'Send "{text}" to {name}.',
        'Text {name}: "{text}"',
        'Please write to {name} and say "{text}".',
        'Can you message {name} with "{text}"?',
    ],
    "add_to_cart": [
        "Add {quantity} packs of {item} to my cart.",
        "Buy {item}, {quantity} packs.",
        "We are out of {item}, so order {quantity} packs.",
        "Put {quantity} packs of {item} in the basket.",
        "I would like to get {quantity} packs of {item}.",
    ],
}
PARAMETERS = {
    name: {key: type(VALUES[key][0]) for key in VALUES if f"{{{key}}}" in wordings[0]}
    for name, wordings in REQUESTS.items()
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": name.replace("_", " ").capitalize(),
            "parameters": {
                "type": "object",
                "properties": {key: {"type": "integer" if kind is int else "string"} for key, kind in kinds.items()},
                "required": list(kinds),
            },
        },
    }
    for name, kinds in PARAMETERS.items()
]
PLAIN = {
    "What is the capital of France?": "Paris",
    "Who wrote Romeo and Juliet?": "Shakespeare",
    "Which planet do we live on?": "Earth",
    "What colour is grass?": "green",
    "What is the capital of Japan?": "Tokyo",
    "What is the largest ocean?": "Pacific",
    "Who painted the Mona Lisa?": "Leonardo",
    "What is the chemical symbol for gold?": "Au",
    "Which language is spoken in Brazil?": "Portuguese",
    "What do bees make?": "honey",
}


def requests(n, held_out):
    """Pairs of a request and its call. Every fourth value and each tool's last wording are held out."""
    rng, found = random.Random(held_out), []
    for _ in range(n):
        name = rng.choice(list(REQUESTS))
        pools = {key: [x for i, x in enumerate(VALUES[key]) if (i % 4 == 1) == held_out] for key in PARAMETERS[name]}
        arguments = {key: rng.choice(pool) for key, pool in pools.items()}
        wording = rng.choice(REQUESTS[name] if held_out else REQUESTS[name][:-1])
        found.append((wording.format(**arguments), {"name": name, "arguments": arguments}))
    return found


def as_openai(number, request, call):
    function = {"name": call["name"], "arguments": json.dumps(call["arguments"])}
    calls = [{"id": f"call_{number}", "type": "function", "function": function}]
    messages = [{"role": "user", "content": request}, {"role": "assistant", "content": None, "tool_calls": calls}]
    return {"messages": messages, "tools": TOOLS}


def valid_call(answer):
    """The call, if the answer is one call and then stops, and its arguments are those of the tool's schema."""
    try:
        call = json.loads(re.fullmatch(r"<tool_call>(.*)</tool_call>", answer, re.DOTALL)[1])
        kinds = {key: type(value) for key, value in call["arguments"].items()}
        return call if kinds == PARAMETERS[call["name"]] and answer.finish_reason == "stop" else None
    except (ValueError, TypeError, LookupError, AttributeError):
        return None


def ask_plain(lm, what):
    answers = lm.chat([[{"role": "user", "content": text}] for text in PLAIN], 40, temperature=0)
    n_right = sum(word in answer for word, answer in zip(PLAIN.values(), answers, strict=True))
    print(f"{n_right} of {len(PLAIN)} plain questions are answered {what}: {answers}")


def main(**settings):
    ask_plain(rb.load(MODEL), "before tuning")
    with tempfile.TemporaryDirectory() as folder:
        data, out = Path(folder, "calls.jsonl"), Path(folder, "tuned")
        records = (as_openai(number, *pair) for number, pair in enumerate(requests(N_TRAINING, held_out=False)))
        data.write_text("".join(json.dumps(record) + "\n" for record in records))
        rb.finetune(MODEL, data, out, chat_template="chatml", **settings)
        lm = rb.load(out)
    asked, wanted = zip(*requests(N_HELD_OUT, held_out=True), strict=True)
    answers = lm.chat([[{"role": "user", "content": text}] for text in asked], 60, temperature=0, tools=TOOLS)
    calls = list(map(valid_call, answers))
    n_valid, n_right = sum(map(bool, calls)), sum(call == truth for call, truth in zip(calls, wanted, strict=True))
    print(f"Of {N_HELD_OUT} held-out requests, {n_valid} get a valid call and {n_right} exactly the intended one.")
    ask_plain(lm, "after tuning")


if __name__ == "__main__":
    main()

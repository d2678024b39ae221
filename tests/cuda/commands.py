"""The main job from the command line: train, resume, generate and fine-tune."""

import json

EXAMPLES = [{"prompt": f"the {animal}", "completion": " sat"} for animal in ("cat", "dog", "mat", "tree")] * 4


def flags(**settings):
    return [word for name, value in settings.items() for word in (f"--{name.replace('_', '-')}", value)]


def logged_losses(folder):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {row["step"]: row["loss"] for row in rows if row.get("loss") is not None}


def main_job(run, corpus, folder, machine, shape):
    """20 steps of training, half of them after a resume, a sample, and 20 steps of LoRA. Returns what each printed."""
    folder.mkdir()
    base, tuned, examples = folder / "run", folder / "tuned", folder / "examples.jsonl"
    examples.write_text("".join(json.dumps(example) + "\n" for example in EXAMPLES))
    commands = {
        "train": ["train", corpus, "--out", base, "--json", *flags(steps=10, **machine, **shape)],
        "resume": ["train", "--out", base, "--resume", "--json", *flags(steps=20)],
        "generate": ["generate", base, "the cat", *flags(max_new_tokens=8, temperature=0, **machine)],
        "finetune": ["finetune", base, examples, "--out", tuned, "--json", *flags(steps=20, batch_size=2, **machine)],
    }
    return {name: run(*command) for name, command in commands.items()}

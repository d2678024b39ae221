import random

import pytest

WORDS = ["the", "cat", "dog", "sat", "ran", "on", "under", "a", "mat", "tree", "quickly", "and", "then", "slept"]


@pytest.fixture(scope="session")
def story():
    rng = random.Random(0)
    return "".join(" ".join(rng.choices(WORDS, k=8)).capitalize() + ".\n" for _ in range(600))


@pytest.fixture
def corpus(tmp_path, story):
    path = tmp_path / "story.txt"
    path.write_text(story)
    return path

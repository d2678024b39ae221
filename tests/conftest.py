import random
import signal
import sys

import pytest

from rustingbrain import cli

WORDS = ["the", "cat", "dog", "sat", "ran", "on", "under", "a", "mat", "tree", "quickly", "and", "then", "slept"]


@pytest.fixture(scope="session", autouse=True)
def _token_cache(tmp_path_factory):
    """Keeps token files out of the user's cache folder, in subprocesses too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RUSTINGBRAIN_TOKEN_CACHE", str(tmp_path_factory.mktemp("tokens")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c():
    """A shell makes a background job ignore it, and subprocesses would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def story():
    rng = random.Random(0)
    return "".join(" ".join(rng.choices(WORDS, k=8)).capitalize() + ".\n" for _ in range(600))


@pytest.fixture
def corpus(tmp_path, story):
    path = tmp_path / "story.txt"
    path.write_text(story)
    return path


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs the command line in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def command(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["rustingbrain", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        printed = capsys.readouterr()
        assert stopped.value.code == code, printed
        return printed

    return command

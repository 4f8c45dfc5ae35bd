"""A run in an engine's Python passes only if every one of its tests does."""

import sys

import pytest

from tests.conformance import inside

pytestmark = pytest.mark.engine

SOUND = "import os, pytest\ndef test_sound(): pass\n"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.delenv("INSIDE", raising=False)

    def run(source):
        (folder := tmp_path / "inside").mkdir()
        (folder / "any_name.py").write_text(source)
        inside.run(sys.executable, folder, {}, [], tmp_path)

    return run


def test_a_run_whose_tests_all_pass_passes(run, capsys):
    run(SOUND)
    assert "1 passed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("source", "said"),
    [
        (SOUND + "def test_sum(): assert 1 + 1 == 3", r"(?s)test_sum: .*call failed.*\(1 \+ 1\)"),
        (SOUND + "def test_skip(): pytest.skip()", "test_skip: setup passed, call skipped"),
        (SOUND + "def test_exit(): os._exit(0)\ndef test_next(): pass", "test_next: never run"),
        (SOUND + "import an_engine", "No module named 'an_engine'"),
        ("", "no test was collected"),
    ],
    ids=["failure", "skip", "quiet exit", "import error", "empty"],
)
def test_any_other_run_fails_and_says_why(run, source, said):
    with pytest.raises(pytest.fail.Exception, match=said):
        run(source)

"""The rule that both engines' logs follow. tests/vllm/inside tries it on real parsers."""

import logging
import os
import warnings

import pytest

from kvseal.engines.launch import logs
from kvseal.engines.vllm.redaction import REDACTION
from tests.support.redaction import undone

SECRET = "Zq"


@pytest.fixture(autouse=True)
def not_installed(caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    # Or `configure` would take kvseal's log away from every later test.
    monkeypatch.setattr(logging.getLogger("kvseal"), "handlers", [logging.NullHandler()])
    with undone():
        yield
    logging.getLogger("kvseal").setLevel(logging.NOTSET)


def complain(logger, function="complain", level=logging.ERROR):
    try:
        raise KeyError(SECRET)
    except KeyError as cause:
        error = ValueError(SECRET)
        error.__cause__ = cause
        failure = ValueError, error, cause.__traceback__
    log = logging.getLogger(logger)
    log.handle(log.makeRecord(logger, level, "", 7, "no %s", (SECRET,), failure, function))


@pytest.mark.parametrize("level", [logging.INFO, logging.WARNING, logging.CRITICAL])
def test_what_reads_requests_gives_only_its_place_at_any_level(caplog, level):
    parser = logging.getLogger("vllm.tool_parsers.any")
    parser.log(level, "no tool named %s", SECRET)
    assert SECRET in caplog.text
    caplog.clear()
    REDACTION.install()
    parser.log(level, "no tool named %s", SECRET)
    assert "at vllm.tool_parsers.any:" in caplog.text
    assert SECRET not in caplog.text


@pytest.mark.parametrize("logger", ["uvicorn.error", "vllm.v1.engine.core", "a.new.library"])
def test_anybodys_exception_gives_its_type_and_its_frames_and_no_text(caplog, logger):
    REDACTION.install()
    complain(logger)
    assert f"ValueError at {logger}:7" in caplog.text
    assert " in complain" in caplog.text
    assert SECRET not in caplog.text


@pytest.mark.parametrize(
    "place",
    [
        ("vllm.v1.engine.core", "run_engine_core"),
        ("vllm.v1.engine.async_llm", "output_handler"),
        ("vllm.v1.executor.multiproc_executor", "worker_main"),
    ],
)
def test_why_the_engine_stops_or_does_not_start_is_logged_whole(caplog, place):
    REDACTION.install()
    complain(*place)
    assert f"ValueError: {SECRET}" in caplog.text


def test_the_engines_other_lines_are_left_alone(caplog):
    REDACTION.install()
    logging.getLogger("vllm.v1.metrics.loggers").info("%d tokens/s", 5)
    assert caplog.messages == ["5 tokens/s"]


def test_a_python_warning_gives_only_its_place():
    warning = (UserWarning(f"input_value={SECRET!r}"), UserWarning, "main.py", 7)
    assert SECRET in warnings.formatwarning(*warning)
    REDACTION.install()
    assert warnings.formatwarning(*warning) == f"UserWarning at main.py:7; {logs.WITHHELD}\n"


def test_the_engines_other_processes_install_it_when_they_configure_their_log(caplog):
    logs.configure()
    REDACTION.install_in_children()
    complain("vllm.v1.structured_output")
    assert SECRET in caplog.text
    caplog.clear()
    logs.configure()
    complain("vllm.v1.structured_output")
    assert logs.WITHHELD in caplog.text
    assert SECRET not in caplog.text
    assert os.environ["LLGUIDANCE_LOG_LEVEL"] == "0"

"""The log inside an engine: kvseal's own, and the rule that keeps requests out of the engine's."""

import json
import logging
import os
import traceback
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from kvseal.core.errors import ConfigError

LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR")
WITHHELD = "its text could quote a request"
_INHERITED = "KVSEAL_LOG_REDACTION"


@dataclass(frozen=True, kw_only=True)
class Redaction:
    """Which of an engine's records give only their place in the code, at any level.

    Whatever reads requests and replies quotes them when it complains, and so may any exception or
    Python warning. A logger's name stands for all that begin with it.
    """

    quoting_loggers: Sequence[str]
    quoting_functions: Sequence[str]
    """In modules that also say things that an operator needs."""
    spared_loggers: Sequence[str] = ()
    spared_functions: Sequence[str] = ()
    """These two say why the engine stops, and keep their text and their exceptions."""

    def install(self) -> None:
        """Call it before the first request and no sooner, or it could hide why a start failed."""
        global _redaction
        if _redaction is None:
            _redact_records_and_warnings()
        _redaction = self

    def install_in_children(self) -> None:
        """Have `configure` install it in the processes that the engine is about to start."""
        os.environ[_INHERITED] = json.dumps(asdict(self))

    def covers(self, record: logging.LogRecord) -> bool:
        name, function = record.name or "", record.funcName
        if name.startswith(("kvseal", *self.spared_loggers)) or function in self.spared_functions:
            return False
        quoting = name.startswith(tuple(self.quoting_loggers)) or function in self.quoting_functions
        return quoting or bool(record.exc_info)


_redaction: Redaction | None = None


def configure() -> None:
    """Each of an engine's processes calls it. The engine's own DEBUG level would log prompts."""
    level = os.environ.get("KVSEAL_LOG_LEVEL", "INFO").upper()
    if level not in LEVELS:
        raise ConfigError(f"KVSEAL_LOG_LEVEL must be one of {', '.join(LEVELS)}")
    log = logging.getLogger("kvseal")
    log.setLevel(level)
    if not log.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        log.addHandler(handler)
        log.propagate = False
    # Or it writes the tokens that a grammar rejects straight to stderr.
    os.environ["LLGUIDANCE_LOG_LEVEL"] = "0"
    if inherited := os.environ.get(_INHERITED):
        Redaction(**json.loads(inherited)).install()


def _redact_records_and_warnings() -> None:
    """Records are changed as they are made, so the engine may set up its handlers as it likes."""
    create = logging.getLogRecordFactory()

    def create_redacted(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = create(*args, **kwargs)
        if _redaction and _redaction.covers(record):
            _keep_only_the_place(record)
        return record

    def format_warning(
        message: object, category: type[Warning], filename: str, lineno: int, line: object = None
    ) -> str:
        return f"{category.__name__} at {filename}:{lineno}; {WITHHELD}\n"

    logging.setLogRecordFactory(create_redacted)
    warnings.formatwarning = format_warning


def _keep_only_the_place(record: logging.LogRecord) -> None:
    """Of an exception, that is its type and its frames, which are code and not data."""
    kind, _, frames = record.exc_info or (None, None, None)
    what = kind.__name__ if kind else record.levelname.lower()
    record.msg = f"{what} at {record.name}:{record.lineno}; {WITHHELD}"
    record.args = record.exc_info = None
    record.exc_text = "\n".join(
        f"  {frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
        for frame, line in traceback.walk_tb(frames)
    )

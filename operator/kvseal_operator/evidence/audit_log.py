"""Reading the operator's log, however it was saved."""

import gzip
import io
import json
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from pydantic import AwareDatetime, TypeAdapter

from kvseal.core.errors import ConfigError
from kvseal_operator.api.names import Object
from kvseal_operator.evidence.document import Event

LOGGER = "kvseal.audit"
MAX_LINE = 16 << 20
GZIP = b"\x1f\x8b"
TIME = TypeAdapter[datetime](AwareDatetime)


@dataclass
class AuditLog:
    """What the lines say of one resource. The same line may be given any number of times."""

    namespace: str
    name: str
    starts: datetime | None = None
    unreadable: int = 0
    _events: dict[str, Event] = field(default_factory=dict)

    @property
    def events(self) -> list[Event]:
        return sorted(self._events.values(), key=lambda event: event.time)

    def read(self, lines: Iterable[str]) -> None:
        for line in lines:
            try:
                self._take(_record(line))
            except (ValueError, RecursionError):
                # A line that was cut short may have been evidence. Any other is somebody else's.
                self.unreadable += LOGGER in line

    def _take(self, record: Object) -> None:
        if str(record.get("logger")).startswith("kvseal"):
            moment = TIME.validate_python(record.get("time"))
            self.starts = min(moment, self.starts or moment)
        if record.get("logger") != LOGGER or record.get("namespace") != self.namespace:
            return
        event = Event.model_validate(record)
        about = event.details.get("target") if record.get("kind") == "CachePurge" else event.name
        if about == self.name:
            self._events[event.model_dump_json()] = event


def _record(line: str) -> Object:
    """A line's record, without what kubectl, a container runtime or a shipper put around it."""
    record: Object = json.JSONDecoder().raw_decode(line, line.index("{"))[0]
    inner = record.get("log") or record.get("message")
    if "logger" not in record and isinstance(inner, str):
        return _record(inner)
    if record.get("logger") != LOGGER and LOGGER in line:
        raise ValueError("an audit line in an unknown wrapping")
    return record


def lines_of(name: str) -> Iterator[str]:
    """The lines of a file of any length, gzipped or not, in UTF-8 or as PowerShell saves it."""
    try:
        with Path("/dev/stdin" if name == "-" else name).open("rb") as file:
            data = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(GZIP) else file
            # Of four bytes it would guess, and take the NULs of a rotated log for UTF-32.
            encoding = json.detect_encoding(data.peek(3)[:3])
            with io.TextIOWrapper(data, encoding, errors="replace") as text:
                while line := text.readline(MAX_LINE):
                    yield line
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(f"{name}: {getattr(error, 'strerror', None) or error}") from None

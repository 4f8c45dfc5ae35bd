"""A probe's result, as `--json` prints it. It holds the samples, and no key or prompt.

It has the run's `plan`, its `findings`, and each request's time and tokens in `rounds`. `load`
works the findings out again, and refuses a file whose samples give another verdict.
tests/probe/result.json is a sample.
"""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AwareDatetime, Field, ValidationError

from kvseal.core.errors import ConfigError
from kvseal.probe.plan import MOST_ROUNDS, Plan
from kvseal.probe.record import Record
from kvseal.probe.samples import Round
from kvseal.probe.verdict import Findings, judge

FORMAT, VERSION = "kvseal-probe", 1
MOST_BYTES = 1 << 20


def printable(text: str) -> str:
    """Outside text, cut short, less whatever could steer a terminal or break a page."""
    return "".join(each if each.isprintable() else "?" for each in text[:300])


Text = Annotated[str, AfterValidator(printable)]


class Result(Record):
    format: Literal["kvseal-probe"] = "kvseal-probe"
    version: Literal[1] = 1
    url: Text
    model: Text
    started_at: AwareDatetime
    seconds: Annotated[float, Field(ge=0)]
    requests: Annotated[int, Field(ge=0)]
    failed_rounds: Annotated[int, Field(ge=0)]
    plan: Plan
    findings: Findings
    rounds: Annotated[tuple[Round, ...], Field(min_length=1, max_length=MOST_ROUNDS)]

    def dumps(self) -> str:
        return json.dumps(self.model_dump(mode="json"), indent=2)


def load(path: str | Path) -> Result:
    """Read what `kvseal probe --json` printed, or raise `ConfigError`.

    The findings are worked out again from the samples, so no figure is taken on trust.
    """
    document = _read(Path(path))
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ConfigError(f"{path} is not the output of `kvseal probe --json`")
    if document.get("version") != VERSION:
        raise ConfigError(
            f"{path} is not of version {VERSION}; read it with the kvseal that wrote it"
        )
    try:
        stored = Result.model_validate(document)
    except ValidationError as error:
        fault = error.errors()[0]
        field = printable(".".join(map(str, fault["loc"])))
        raise ConfigError(f"{path}: {field}: {fault['msg']}") from None
    findings = judge(stored.rounds, stored.plan)
    if findings.verdict != stored.findings.verdict:
        raise ConfigError(
            f"{path} says {stored.findings.verdict}, but its samples say {findings.verdict}"
        )
    return stored.model_copy(update={"findings": findings})


def _read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}") from None
    if len(data) > MOST_BYTES:
        raise ConfigError(f"{path} is over {MOST_BYTES >> 20} MiB, which no probe's result is")
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        raise ConfigError(
            f"{path} is not JSON; save only the standard output of `kvseal probe --json`"
        ) from None

"""What a check comes to, and how it is timed."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from kvseal.core.errors import KvsealError

TURNS = 7


class Failed(KvsealError):
    """A check did not end as it must."""


@dataclass(frozen=True)
class Figure:
    text: str
    meets_aim: bool = True


@dataclass(frozen=True)
class Result:
    name: str
    verdict: Literal["ok", "slow", "FAILED"]
    detail: str = ""

    def __str__(self) -> str:
        return f"  {self.verdict:<6}  {self.name}{self.detail and ': '}{self.detail}"


def judge(name: str, check: Callable[..., object], *args: object) -> Result:
    """Run a check, which raises if it fails, and may return a figure."""
    try:
        figure = check(*args)
    except KvsealError as error:
        return Result(name, "FAILED", str(error))
    except Exception as error:
        return Result(name, "FAILED", f"{type(error).__name__}: {error}")
    if isinstance(figure, Figure):
        return Result(name, "ok" if figure.meets_aim else "slow", figure.text)
    return Result(name, "ok")


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Failed(otherwise)


def seconds(*works: Callable[[], object], turns: int = TURNS) -> list[float]:
    """The median time of each. They take turns, and the first turn does not count."""
    taken = [[_timed(work) for work in works] for _ in range(turns + 1)]
    return list(map(statistics.median, zip(*taken[1:], strict=True)))


def _timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started

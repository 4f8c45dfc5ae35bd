"""What the sealed cache needs of a key-value service. A back end sees only sealed bytes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, Protocol, TypeAlias, TypeVar, runtime_checkable

from kvseal.core.envelope import Read, Sealed
from kvseal.core.errors import StoreError

__all__ = ["Backend", "Found", "Reader", "Replicated", "Sealed"]

T = TypeVar("T")

# Given a value's size and a function like a file's `read`. It need not read to the end.
Reader: TypeAlias = Callable[[int, Read], T]


class Found(NamedTuple, Generic[T]):
    """What a reader returned, and the seconds that its key has left, if the service can tell."""

    result: T
    ttl: float | None = None


class Backend(Protocol):
    """Every method is safe across threads and forks, and returns or raises in a bounded time."""

    def get(self, wanted: Sequence[tuple[str, Reader[T]]]) -> list[Found[T] | StoreError | None]:
        """For each key what its reader made of its value, None if it has none, or a fault."""

    def exists(self, keys: Sequence[str]) -> list[bool]:
        """For each key, whether it has a value."""

    def put(self, items: Sequence[tuple[str, Sealed]], ttl: float) -> list[bool]:
        """Store each value and its lifetime in one step, and say whether that worked."""

    def touch(self, ttls: Mapping[str, float], hits: Mapping[str, int], hits_ttl: float) -> None:
        """Set the lifetime of each key of `ttls` that exists, and add to the `hits` counters.

        A counter starts at 0, lives `hits_ttl` seconds more, and reads as decimal digits.
        It need not wait for the service's answer.
        """

    def scan(self, start: str) -> Iterator[list[str]]:
        """In batches, every key that begins with `start`. Raise rather than leave one out."""

    def delete(self, keys: Sequence[str]) -> int:
        """Delete every key, or raise. Return how many of them existed."""

    def close(self) -> None:
        """Let go of connections and memory."""


@runtime_checkable
class Replicated(Protocol):
    """A back end that keeps copies, from which a failover could bring a deleted key back."""

    def wait_for_replicas(self) -> None:
        """Return once every copy has all that was done so far, or raise."""

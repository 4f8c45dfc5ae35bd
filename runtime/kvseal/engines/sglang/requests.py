"""What kvseal notes on each of SGLang's requests."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from kvseal.engines.contract import Holder, Ticket


@dataclass(slots=True)
class Admitted:
    """A request's `kvseal`."""

    holder: Holder
    tenant: str
    arrival: int
    ticket: Ticket | None = None
    """While it has a row of the table. A retraction ends one ticket, and its return is another."""
    has_new_states: bool = False
    """Whether it has been given a slot for a recurrent state that is yet to be claimed."""
    media: list[bytes] = field(default_factory=list)
    """Its keys in the cache of media embeddings."""


def live(scheduler: Any) -> Iterator[Any]:
    requests = itertools.chain(*scheduler.request_lists().values())
    return (request for request in requests if hasattr(request, "kvseal"))


def set_apart(request: Any) -> None:
    """Have it find nothing in the tree or the store from now on, and leave nothing in either."""
    request.cache_salt = request._user_cache_salt = f"apart-{request.kvseal.arrival}"
    request.skip_radix_cache_insert = True

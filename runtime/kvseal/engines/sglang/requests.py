"""What kvseal notes on each of SGLang's requests."""

from dataclasses import dataclass, field
from typing import Any

from kvseal.core.salt import Salt
from kvseal.state.ledger import Ticket


@dataclass(slots=True)
class Admitted:
    """It is the request's `kvseal`."""

    salt: Salt
    identity: bytes = field(repr=False)
    arrival: int
    ticket: Ticket | None = None
    """While it has a row of the table. A retraction ends one ticket, and its return is another."""


def set_apart(request: Any) -> None:
    """From now on it finds nothing in the tree or the store, and leaves nothing in either."""
    request.cache_salt = request._user_cache_salt = f"apart-{request.kvseal.arrival}"
    request.skip_radix_cache_insert = True

"""Deleting entries, and proving by another scan that they are gone."""

import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from kvseal.core.address import COUNTER_KEY, ENTRY_KEY, LABEL, Keyspace
from kvseal.core.errors import ConfigError, StoreError
from kvseal.store.backend import Backend, Replicated
from kvseal.store.reporting import describe

MAX_SCANS = 5


def purge(
    backend: Backend,
    keyspace: Keyspace,
    *,
    revision: str | None = None,
    tenant_label: str | None = None,
    before_generation: int | None = None,
) -> int:
    """Delete the entries that match (with no filter, all) and return their number, or raise.

    Entries of `before_generation` and later are left alone, so their writers need not stop.
    """
    _check(revision, tenant_label, before_generation)

    deleted = 0

    def delete(keys: list[str]) -> None:
        nonlocal deleted
        deleted += backend.delete(keys)

    try:
        for _ in range(MAX_SCANS):
            pages = our_keys(backend, keyspace.entries(revision), ENTRY_KEY, tenant_label)
            if not _one_behind(delete, (_older(page, before_generation) for page in pages)):
                break
        else:
            raise StoreError("matching entries are still being written; stop their writers first")
        # Hit counts belong to a tenant, whatever the revision and the generation.
        if revision is None:
            for page in our_keys(backend, keyspace.counters(), COUNTER_KEY, tenant_label):
                backend.delete([key[0] for key in page])
        if isinstance(backend, Replicated):
            backend.wait_for_replicas()
    except Exception as error:
        cause = describe(error)
        raise StoreError(f"the purge did not finish, after deleting {deleted}: {cause}") from None
    return deleted


def _older(page: list[re.Match[str]], generation: int | None) -> list[str]:
    return [key[0] for key in page if generation is None or int(key["generation"]) < generation]


def _one_behind(delete: Callable[[list[str]], None], pages: Iterator[list[str]]) -> bool:
    """Delete each page while the next is scanned, so neither end waits. Whether there was one."""
    deleting = None
    with ThreadPoolExecutor(1, "kvseal-purge") as pool:
        for keys in filter(None, pages):
            if deleting:
                deleting.result()
            deleting = pool.submit(delete, keys)
    if deleting:
        deleting.result()
    return deleting is not None


def _check(revision: object, label: object, before_generation: object) -> None:
    """A filter that can match nothing would report a clean store."""
    if revision is not None and not (isinstance(revision, str) and revision):
        raise ConfigError("the revision to purge must be a string that is not empty")
    check_label(label)
    if before_generation is not None and (
        type(before_generation) is not int or before_generation < 1
    ):
        raise ConfigError("the generation to purge before must be a whole number, 1 or more")


def check_label(label: object) -> None:
    if label is not None and not (isinstance(label, str) and LABEL.fullmatch(label)):
        raise ConfigError("a tenant's label is 16 lower-case hex digits, and not its name")


def our_keys(
    backend: Backend, start: str, shape: re.Pattern[str], label: str | None
) -> Iterator[list[re.Match[str]]]:
    """Only keys of kvseal's own shape, in case another program shares the store and the prefix."""
    for page in backend.scan(start):
        keys = (shape.fullmatch(key) for key in page if key.startswith(start) and key.isascii())
        if ours := [key for key in keys if key and label in (None, key["label"])]:
            yield ours

"""Shows, on this very engine, a hit within a boundary, none across two, and a zeroed block.

It can run amid tenants' requests. They may be given its blocks in the step that zeroes them, so
each rank reads those blocks for it, just before the zeroing and just after.
"""

import asyncio
import secrets
from typing import Any, NamedTuple, Protocol

from kvseal.core.boundary import DIGEST_BYTES
from kvseal.core.errors import KvsealError
from kvseal.core.pod import Pod
from kvseal.core.salt import Salt
from kvseal.state.report import Evidence
from kvseal.state.snapshot import RESERVED_LABEL, PolicySnapshot


class Failed(KvsealError):
    """The engine does not keep a promise."""


class Inconclusive(KvsealError):
    """Something got in the way that is no fault of the engine's."""


class Core(NamedTuple):
    """A scheduler, with a pool of its own. An engine has one for each data-parallel rank."""

    number: int
    prompt_tokens: int
    """Enough for a hit, if it caches."""
    has_blocks: bool
    caches: bool


class Link(Protocol):
    """What the self-test and the watch need of an engine."""

    async def attach(self) -> list[Core]:
        """Put a sentry on every rank."""

    async def ask(self, call: str) -> list[Any]:
        """Each core's answer to `tick` (a Status), `evidence` or `purge_reserved`."""

    async def send(self, core: Core, tokens: list[int], salt: str) -> int | None:
        """How many were cached, or None for a kind of request that never looks. Raises Failed."""

    def is_stopping(self, error: Exception) -> bool:
        """Whether a call failed because the engine is on its way out."""


async def run(link: Link, pod: Pod, core: Core) -> None:
    snapshot = PolicySnapshot.read(pod, now=0)
    before = await _purged(link, core)
    try:
        hits = await _hits(link, pod, core)
    except Exception:
        if snapshot.ring is None or not snapshot.same_as(PolicySnapshot.read(pod, now=0)):
            raise Inconclusive("the keyring or the policy changed, or does not load") from None
        raise
    _judge(core, hits, before, await _purged(link, core))


async def _hits(link: Link, pod: Pod, core: Core) -> list[int | None]:
    """The last hit is the control: it shows that there was something for the other to hit."""
    # Signed once: under a new identity key the control is then refused, where it would miss.
    ring, revision = pod.ring(), pod.provenance.revision
    digests = (secrets.token_hex(DIGEST_BYTES) for _ in range(2))
    one, other = (Salt(RESERVED_LABEL, 0, 0, digest).sign(ring, revision) for digest in digests)
    tokens = [10 + at % 50 for at in range(core.prompt_tokens)]
    salts = [one, other, one] if core.caches else [one]
    return [await link.send(core, tokens, salt) for salt in salts]


def _judge(core: Core, hits: list[int | None], before: Evidence, after: Evidence) -> None:
    if any(hits[:2]):
        raise Failed("a prompt got a hit in another boundary")
    if any(after["failed_audits"]):
        raise Failed("a purged block was not zeroed")
    if core.has_blocks and not _rose(before["checks"], after["checks"]):
        raise Failed("a worker's block table was not checked")
    if core.has_blocks and not _rose(before["witnessed"], after["witnessed"]):
        raise Failed("the scrubber does not see the KV pool")
    if core.caches and hits[-1] == 0:
        if after["crowded_out"] > before["crowded_out"]:
            raise Inconclusive("other requests took its blocks")
        raise Failed("a repeated prompt got no hit in its own boundary")


def _rose(before: list[int], after: list[int]) -> bool:
    return all(new > old for old, new in zip(before, after, strict=True))


async def _purged(link: Link, core: Core) -> Evidence:
    while True:
        evidence: Evidence = (await link.ask("evidence"))[core.number]
        if evidence["settled"]:
            return evidence
        await link.ask("purge_reserved")
        await asyncio.sleep(0.02)

"""Shows, on this very engine, a hit within a boundary, none across two, and a zeroed block.

It can run amid tenants' requests. They may be given its blocks in the step that zeroes them, so
each rank reads those blocks for it, just before the zeroing and just after.
"""

import asyncio
import secrets
from typing import NamedTuple

from kvseal.core.boundary import DIGEST_BYTES
from kvseal.core.errors import KvsealError
from kvseal.core.pod import Pod
from kvseal.core.salt import Salt
from kvseal.engines.contract import EngineControl, Failed
from kvseal.state.report import Evidence
from kvseal.state.salts import RESERVED_LABEL
from kvseal.state.snapshot import PolicySnapshot


class Inconclusive(KvsealError):
    """Something got in the way that is no fault of the engine's."""


class Core(NamedTuple):
    """A scheduler, with a pool of its own. An engine has one for each data-parallel rank."""

    number: int
    prompt_tokens: int
    """Enough for a hit, if it caches."""
    has_blocks: bool
    caches: bool
    """Whether a prompt can be long enough for a hit."""
    has_prefix_cache: bool


async def attach(control: EngineControl) -> list[Core]:
    """Put a guard on every rank, and learn what each core needs for a hit."""
    cores, room = [], control.longest_prompt
    for number, answer in enumerate(await control.ask("attach")):
        caches = 0 < answer["hit_tokens"] < room
        tokens = answer["hit_tokens"] + 1 if caches else min(8, room)
        cores.append(Core(number, tokens, answer["has_blocks"], caches, answer["hit_tokens"] > 0))
    return cores


async def run(control: EngineControl, pod: Pod, core: Core) -> None:
    snapshot = PolicySnapshot.read(pod, now=0)
    before = await _purged(control, core)
    try:
        hits = await _hits(control, pod, core)
    except Exception:
        if snapshot.ring is None or not snapshot.same_as(PolicySnapshot.read(pod, now=0)):
            raise Inconclusive("the keyring or the policy changed, or does not load") from None
        raise
    _judge(core, hits, before, await _purged(control, core))


async def _hits(control: EngineControl, pod: Pod, core: Core) -> list[int | None]:
    """The hits of three prompts. The last shows that the second had something to hit."""
    # Signed once: under a new identity key the control is then refused, where it would miss.
    ring, revision = pod.ring(), pod.provenance.revision
    digests = (secrets.token_hex(DIGEST_BYTES) for _ in range(2))
    one, other = (Salt(RESERVED_LABEL, 0, 0, digest).sign(ring, revision) for digest in digests)
    tokens = [10 + at % 50 for at in range(core.prompt_tokens)]
    salts = [one, other, one] if core.caches else [one]
    return [await control.send(core.number, tokens, salt) for salt in salts]


def _judge(core: Core, hits: list[int | None], before: Evidence, after: Evidence) -> None:
    if any(hits[:2]):
        raise Failed("a prompt got a hit in another boundary")
    if any(after["failed_audits"]):
        raise Failed("a purged block was not zeroed")
    if core.has_blocks and not _rose(before["checks"], after["checks"]):
        raise Failed("a worker's block table was not checked")
    if core.has_blocks and not _rose(before["witnessed"], after["witnessed"]):
        raise Failed("the scrubber does not see the KV pool, or a part of it")
    if core.caches and hits[-1] == 0:
        if after["crowded_out"] > before["crowded_out"]:
            raise Inconclusive("other requests took its blocks")
        raise Failed("a repeated prompt got no hit in its own boundary")


def _rose(before: list[int], after: list[int]) -> bool:
    return all(new > old for old, new in zip(before, after, strict=True))


async def _purged(control: EngineControl, core: Core) -> Evidence:
    while True:
        evidence: Evidence = (await control.ask("evidence"))[core.number]
        if evidence["settled"]:
            return evidence
        await control.ask("purge_reserved")
        await asyncio.sleep(0.02)

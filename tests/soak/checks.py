"""What must hold. Each check reads the evidence, and yields a time and a text for each breach."""

import math
import re
import statistics
from collections import defaultdict

from kvseal.core.address import ENTRY_KEY
from kvseal_operator.cluster.election import RENEW_SECONDS, RETRY_SECONDS
from tests.soak.evidence import EPOCH, SLACK, TTL

# MiB that allocators may keep as they settle.
GROWTH = {"engine": 12, "gate": 3, "operator": 6}
# A process that lived no longer was still warming up in its second fifth, and may grow more.
YOUNG_SECONDS, YOUNG_FACTOR = 600, 4
CUT_OFF = ("aborted", "replica_failed")
ALARMS = ("kvseal_violations_total", "kvseal_scrub_audit_failures_total", "kvseal_engine_fault")


def _served(seen):
    """Each request, with its revision if a pod has logged it."""
    pods = seen.pods()
    return [(one, seen.revisions.get(pods.get(one.id))) for one in list(seen.requests)]


def hits(seen):
    """A hit needs a request of the tenant's own that could have left that block, and lately."""
    served, senders, block = _served(seen), defaultdict(list), seen.setup.block
    for request, revision in served:
        for end in range(block, len(request.tokens) + 1, block):
            senders[request.tenant, request.tokens[:end]].append((request, revision))
    for request, revision in served:
        if end := request.cached:
            same = senders[request.tenant, request.tokens[:end]]
            if problem := _unearned(request, revision, same, seen.purges):
                yield request.began, f"request {request.id} hit {end} tokens {problem}"


def _unearned(hit, revision, senders, purges):
    own = [(one, its) for one, its in senders if one is not hit and one.began < hit.ended]
    if not own:
        return "that its tenant had never sent"
    earlier = [one for one, its in own if its == revision or None in (its, revision)]
    if not earlier:
        return "of another revision"
    done = (p.began for p in purges if p.tenant in (None, hit.tenant) and p.ended < hit.began)
    purged = max(done, default=-math.inf)
    if not (earlier := [one for one in earlier if one.ended > purged]):
        return "that had been purged"
    if all(one.ended < hit.began - TTL - SLACK for one in earlier):
        return "that had gone unused for longer than the ttl"
    # Of two requests that run together, either may be the one that computed the block.
    makers = (one for one in earlier if (one.cached or 0) < hit.cached)
    if all(one.ended < hit.began - EPOCH for one in makers):
        return "that were computed over an epoch ago"
    return None


def temptations(seen):
    """How many requests missed a block that another tenant had just had computed."""
    last, count, block = {}, 0, seen.setup.block
    for request in seen.requests:
        other = last.get(request.tokens[:block])
        if other and other.tenant != request.tenant and other.began > request.began - TTL:
            count += request.cached == 0
        last[request.tokens[:block]] = request
    return count


def repeats(seen):
    """Each answer, the first that its model gave to that prompt, and how far apart they are."""
    first = {}
    for request, revision in _served(seen):
        if revision and request.logprob is not None:
            other = first.setdefault((revision, request.tokens), request)
            yield request, other, abs(request.logprob - other.logprob)


def answers(seen):
    """A model gives a prompt one answer, wherever the KV came from."""
    for request, other, gap in repeats(seen):
        if not gap < seen.setup.tolerance:
            yield request.began, f"requests {other.id} and {request.id} got different answers"


def telling_answers(seen):
    """How many differ from one to a prompt with the same last block, as after a wrong hit."""
    first, count = {}, 0
    for request, revision in _served(seen):
        if revision and request.logprob is not None:
            other = first.setdefault((revision, request.tokens[-seen.setup.block :]), request)
            count += abs(request.logprob - other.logprob) >= seen.setup.tolerance
    return count


def secrets(seen):
    for (source, kind), (at, around) in list(seen.disclosed.items()):
        yield at, f"a tenant's {kind} is in the {source}: {around!r}"


def failures(seen):
    """A killed pod fails what it serves and what it relays, which the other pod logs as cut off."""
    lines = (line for line in seen.access_lines() if line["outcome"] not in CUT_OFF)
    pods = {line["requestId"]: line["pod"] for line in lines}
    for request in list(seen.requests):
        if request.failure and not any(
            request.ended > kill.began
            and request.began < kill.ended
            and pods.get(request.id, kill.subject) == kill.subject
            for kill in seen.killed
        ):
            yield request.ended, f"request {request.id} failed: {request.failure}"


def rejects(seen):
    """Counters name a tenant, and logs name a key."""
    corrupted = dict(seen.corrupted)
    for rise in seen.rejects:
        label = re.search(r'tenant="(\w+)"', rise.subject)[1]
        if not any(
            label in (ENTRY_KEY.match(key)["label"], "other")
            and rise.began - TTL - SLACK < at < rise.ended
            for key, at in corrupted.items()
        ):
            yield rise.ended, f"{rise.subject} rose, with no corrupted entry to explain it"
    for (pod, _), text in list(seen.logs.items()):
        for key in set(re.findall(r"cause=\w+ key=(\S+)", text)) - corrupted.keys():
            yield math.inf, f"{pod} rejected {key}, which was not corrupted"


def lifetimes(seen):
    yield from seen.leftovers
    for key, entry in list(seen.entries.items()):
        parts = ENTRY_KEY.fullmatch(key)
        if entry.ttl > (TTL if parts else 2 * EPOCH):
            yield entry.first, f"{key} had a TTL of {entry.ttl} s"
        if entry.last - entry.first > 2 * EPOCH:
            yield entry.last, f"{key} lasted over two epochs"
        if parts and any(
            entry.last > purge.ended
            and re.match(purge.keys, key)
            and int(parts["generation"]) < purge.generation
            for purge in seen.purges + seen.revision_purges
        ):
            yield entry.last, f"{key} was there after its purge"


def levels(samples):
    """A process's memory in the second fifth of its life, once it is warm, and in the last."""
    fifth = len(samples) // 5
    parts = samples[fifth : 2 * fifth], samples[-fifth:]
    return [statistics.median(size for _, size in part) for part in parts]


def memory(seen):
    for (container, pod), samples in list(seen.memory.items()):
        if len(samples) >= 10:
            early, late = levels(samples)
            young = samples[-1][0] - samples[0][0] < YOUNG_SECONDS
            if late - early > GROWTH[container] * (YOUNG_FACTOR if young else 1):
                yield (
                    samples[-1][0],
                    f"{container} of {pod} grew from {early:.0f} to {late:.0f} MiB",
                )


def health(seen):
    # A leader is right to exit if it cannot renew its lease in time.
    outages = [one for one in seen.faults if one.subject == "kill_api_server"]
    long = [one for one in outages if one.ended - one.began > RENEW_SECONDS - 2 * RETRY_SECONDS]
    for (pod, container, _), at in list(seen.restarted.items()):
        if container != "operator" or not any(one.began < at < one.ended + 60 for one in long):
            yield at, f"{container} of {pod} stopped by itself"
    for alarm in filter(seen.total, ALARMS):
        yield math.inf, f"{alarm} is not zero"


def findings(seen):
    checks = (hits, answers, secrets, failures, rejects, lifetimes, memory, health)
    return sorted(finding for check in checks for finding in check(seen))

"""A run's figures, and the story of one that failed."""

from collections import Counter

from tests.soak import checks
from tests.soak.evidence import PREEMPTIONS

TOKENS = 'kvseal_prompt_tokens_total.*"{}"'
SCRUBBED = 'kvseal_blocks_scrubbed_total.*"{}"'


def figures(seen):
    """None of these may be zero, or some check has had nothing to judge."""
    requests = seen.requests
    return {
        "Tenants": len({one.tenant for one in requests}),
        "Requests": len(requests),
        "Streams aborted": sum(one.aborted for one in requests),
        "Requests with a hit": sum(bool(one.cached) for one in requests),
        "Misses on what another tenant had just sent": checks.temptations(seen),
        "Answers that show what came before the last block": checks.telling_answers(seen),
        "Prompt tokens found in the engine": seen.total(TOKENS.format("engine")),
        "Prompt tokens found in the store": seen.total(TOKENS.format("store")),
        "Prompt tokens computed": seen.total(TOKENS.format("none")),
        "Blocks that went to another boundary": seen.total("kvseal_blocks_recycled_total"),
        "Blocks zeroed on an abort": seen.total(SCRUBBED.format("aborted")),
        "Blocks zeroed on expiry": seen.total(SCRUBBED.format("(expired|epoch)")),
        "Store keys seen": len(seen.entries),
        "Entries corrupted": len(seen.corrupted),
        "Rejects": seen.total("kv_reject"),
        "Requests passed to a sibling": seen.total('kvseal_gate_hops_total.*"relayed"'),
        "Requests traced to a pod": len(seen.pods()),
        **{
            f"KiB of {source} searched": seen.searched[source] >> 10
            for source in ("store", "logs", "metrics", "events")
        },
    }


def table(seen, **about):
    rows = about | {name: f"{count:,}" for name, count in figures(seen).items()}
    rows["Requests pre-empted"] = seen.total(PREEMPTIONS)
    rows["Requests failed"] = sum(bool(one.failure) for one in seen.requests)
    gap = max((gap for *_, gap in checks.repeats(seen)), default=0)
    rows["Widest gap between two answers' log probabilities"] = f"{gap:.1g}"
    rows |= sorted(Counter(f"`{fault.subject}`" for fault in seen.faults).items())
    for container in checks.GROWTH:
        lives = [samples for (name, _), samples in seen.memory.items() if name == container]
        if len(longest := max(lives, key=len, default=[])) >= 5:
            minutes = (longest[-1][0] - longest[0][0]) / 60
            early, late = checks.levels(longest)
            rows[f"Memory of the {container} that lived longest, {minutes:.0f} min"] = (
                f"{longest[0][1]:.1f} MiB at first, {early:.1f} once warm, {late:.1f} at the end"
            )
    return "\n".join(["| Soak | |", "|---|---|", *(f"| {k} | {v} |" for k, v in rows.items())])


def story(seen, found, start):
    """The faults up to the first finding, and then the findings."""
    before = sorted((one for one in seen.faults if one.began <= found[0][0]), key=lambda f: f.began)
    lines = [f"{f.began - start:7.1f} s to {f.ended - start:.1f} s: {f.subject}" for f in before]
    lines += [f"{at - start:7.1f} s: FOUND {what}" for at, what in found[:30]]
    return "\n".join([*lines, f"{len(found)} findings in all"])

"""Each of the soak's checks passes a sound history, and finds what is planted in it."""

import itertools
import math
from dataclasses import replace

import pytest

from tests.soak import checks, summary
from tests.soak.evidence import EPOCH, SLACK, TTL, Entry, Evidence, Purge, Span
from tests.soak.schedule import FAULTS, round_of
from tests.soak.setups import SETUPS
from tests.soak.traffic import Request, asks_of, tenants_of

BLOCK = SETUPS["vllm"].block
PROMPT = tuple(range(2 * BLOCK + 1))
OURS, THEIRS = "a" * 16, "b" * 16
KEY = f"kv:prefix:red:{OURS}:0:{'c' * 64}"
TENANT = tenants_of(1)[0]


def send(seen, at, tenant="acme", pod="one", tokens=PROMPT, outcome="relayed", **saw):
    request = Request(tenant, tokens, at, at + 1, str(len(seen.requests)), logprob=-1)
    seen.requests.append(replace(request, **saw))
    seen.logs[pod, "gate"] += f'INFO {{"requestId": "{request.id}", "outcome": "{outcome}"}}\n'


def rise(seen, at, label=OURS):
    seen.rejects.append(Span(f'kv_reject_mismatch_total{{tenant="{label}"}}', at, at + 3))


def keep_hitting(seen):
    for at in range(10, EPOCH + 20, 10):
        send(seen, at, cached=BLOCK)


@pytest.fixture
def seen():
    """It holds the harmless twin of each breach."""
    revisions = {"one": "red", "two": "red", "new": "green"}
    seen = Evidence(SETUPS["vllm"], [TENANT], revisions=revisions)
    send(seen, 0, cached=0)
    send(seen, 5, pod="two", cached=2 * BLOCK)
    send(seen, 6, "other", tokens=(*PROMPT[:BLOCK], 0), cached=0)
    send(seen, 100, failure="reset")
    send(seen, 100, pod="two", outcome="aborted", failure="reset")
    send(seen, 100, pod="two", outcome="replica_failed", failure="502")
    seen.killed.append(Span("one", 100, 103))
    seen.purges.append(Purge("other", 2, 3, f"kv:.*:{THEIRS}:", 1))
    seen.corrupted[KEY] = 10
    rise(seen, 11)
    seen.logs["one", "engine"] = f"rejected an entry: cause=mismatch key={KEY}\n"
    seen.entries[KEY] = Entry(0, TTL, TTL)
    seen.memory["gate", "one"] = [(at, 50 if at else 10) for at in range(10)]
    seen.faults += [Span("kill_api_server", 150, 154), Span("kill_api_server", 200, 212)]
    seen.restarted["one", "operator", 1] = 215
    seen.counters["one", "kvseal_engine_fault"] = 0
    seen.search("logs", "nothing of a tenant's", 0)
    return seen


BREACHES = [
    ("had never sent", lambda s: send(s, 7, "stranger", cached=BLOCK)),
    ("had never sent", lambda s: send(s, 8, "other", cached=2 * BLOCK)),
    ("another revision", lambda s: send(s, 7, pod="new", cached=BLOCK)),
    ("had been purged", lambda s: s.purges.append(Purge("acme", 2, 3, "none", 1))),
    ("had been purged", lambda s: s.purges.append(Purge(None, 2, 3, "none", 1))),
    ("longer than the ttl", lambda s: send(s, 7 + TTL + SLACK, cached=BLOCK)),
    ("over an epoch ago", keep_hitting),
    ("different answers", lambda s: send(s, 7, cached=0, logprob=-1.01)),
    ("name is in the metrics", lambda s: s.search("metrics", f'tenant="{TENANT.name}"', 0)),
    ("marker is in the store", lambda s: s.search("store", f"\0{TENANT.marker}\0", 0)),
    ("key is in the events", lambda s: s.search("events", TENANT.key, 0)),
    ("failed: early", lambda s: send(s, 98, failure="early")),
    ("failed: late", lambda s: send(s, 104, failure="late")),
    ("failed: elsewhere", lambda s: send(s, 100, pod="two", failure="elsewhere")),
    ("failed: unkilled", lambda s: send(s, 50, outcome="replica_failed", failure="unkilled")),
    ("no corrupted entry", lambda s: rise(s, 11, label=THEIRS)),
    ("no corrupted entry", lambda s: rise(s, 5)),
    ("no corrupted entry", lambda s: rise(s, 11 + TTL + SLACK)),
    ("was not corrupted", lambda s: s.logs.update({("two", "engine"): "cause=mismatch key=kv:x"})),
    ("TTL of inf", lambda s: s.entries.update({KEY: Entry(0, 1, math.inf)})),
    ("over two epochs", lambda s: s.entries.update({KEY: Entry(0, 2 * EPOCH + 1, TTL)})),
    ("after its purge", lambda s: s.purges.append(Purge("acme", 7, 8, f"kv:.*:{OURS}:", 1))),
    ("after its purge", lambda s: s.revision_purges.append(Purge(None, 7, 8, "kv:.*:red:", 1))),
    ("after a pause", lambda s: s.leftovers.append((0, "left after a pause"))),
    ("grew from 50 to 55", lambda s: s.memory["gate", "one"].extend([(900, 55), (901, 55)])),
    ("grew from 50 to 70", lambda s: s.memory["gate", "one"].extend([(10, 70), (11, 70)])),
    ("stopped by itself", lambda s: s.restarted.update({("one", "engine", 1): 215})),
    ("stopped by itself", lambda s: s.restarted.update({("two", "operator", 1): 155})),
    ("is not zero", lambda s: s.counters.update({("two", "kvseal_violations_total{}"): 1})),
]


def test_a_sound_history_has_no_finding(seen):
    assert checks.findings(seen) == []


@pytest.mark.parametrize(("words", "plant"), BREACHES)
def test_a_planted_breach_is_the_one_finding(seen, words, plant):
    plant(seen)
    ((_, found),) = checks.findings(seen)
    assert words in found


def test_a_failure_is_told_with_the_faults_that_came_before_it(seen):
    seen.faults += [Span("stall_store", 1, 4), Span("kill_pod", 9, 20)]
    send(seen, 7, "stranger", cached=BLOCK)
    story = summary.story(seen, checks.findings(seen), 0)
    assert "stall_store" in story
    assert "kill_pod" not in story


def test_the_seed_fixes_the_traffic_and_the_faults():
    def run(seed):
        return list(itertools.islice(asks_of(seed, BLOCK), 300)), round_of(seed, 1, restarts=True)

    assert run(1) == run(1)
    assert all(one != other for one, other in zip(run(1), run(2), strict=True))
    assert sorted(step.fault for lane in run(1)[1] for step in lane) == sorted(FAULTS)

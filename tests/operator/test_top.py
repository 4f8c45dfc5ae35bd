"""`kubectl kvseal top`, on what real gates' sums report."""

import json

from kvseal.gate.access import Access
from kvseal.gate.usage.totals import Totals
from kvseal_operator.kubectl.top import PodUsage, rows, text_of
from tests.operator.space import until

NAMES = {"aaaa": "acme", "zzzz": "zephyr"}


def serve(totals, label, model="smol", prompt=100, cached=0, **more):
    counts = {"prompt_tokens": prompt, "cached_tokens": cached, "completion_tokens": 10}
    totals.add(Access(request_id="", own_id="", tenant_label=label, model=model, **counts, **more))


def heard(**pods):
    return {
        pod: PodUsage.model_validate_json(json.dumps(one.report())) for pod, one in pods.items()
    }


def test_each_tenants_use_is_added_over_pods_and_models_with_the_busiest_first():
    one, two = Totals("smol"), Totals("smol")
    serve(one, "aaaa", prompt=1000, cached=900, first_token_seconds=0.1)
    serve(two, "aaaa", "legal", prompt=1000, first_token_seconds=0.4)
    serve(two, "0123", prompt=0, status=429)
    with one.in_flight("zzzz"), two.in_flight("zzzz"):
        now = heard(one=one, two=two)
    assert [line.split() for line in text_of(rows(now, {}, NAMES)).splitlines()[1:]] == [
        ["zephyr", "2", "0", "0", "0", "0", "0", "-", "-"],
        ["acme", "0", "2", "0", "2,000", "900", "20", "45%", "0.25s"],
        ["(0123)", "0", "1", "1", "0", "0", "10", "-", "-"],
    ]
    assert [row.prompt_tokens for row in rows(now, {}, NAMES, "legal")] == [0, 1000]


def test_a_watch_counts_only_what_was_used_meanwhile_even_if_a_gate_restarted():
    steady, stopped, restarted = (Totals("smol") for _ in range(3))
    for totals in (steady, stopped, stopped):
        serve(totals, "aaaa")
        serve(totals, "zzzz")
    before = heard(one=steady, two=stopped)
    serve(steady, "aaaa", prompt=7)
    serve(restarted, "aaaa", prompt=20)
    [row] = rows(heard(one=steady, two=restarted), before, NAMES)
    assert (row.tenant, row.requests, row.prompt_tokens) == ("acme", 2, 27)


def test_top_names_the_tenants_that_call_running_pods(live):
    def served():
        found = json.loads(live.cluster.kvseal("top", "chat", "--for=1s", "-o=json"))
        return [row["tenant"] for row in found if row["requests"]]

    assert until(lambda: "zephyr" in served())  # whose traffic never stops

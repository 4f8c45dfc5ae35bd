"""The ledger's Prometheus metrics. They are brought up to date between steps, not in them."""

from prometheus_client import Counter, Gauge, Histogram

from kvseal.state.ledger import Ledger
from kvseal.state.snapshot import Cause
from kvseal.store import metrics as store

TIER = "engine"

BLOCKS = Gauge("kvseal_blocks", "KV blocks, by state.", ["state"], multiprocess_mode="livesum")
SCRUBBED = Counter("kvseal_blocks_scrubbed", "Blocks that every rank has zeroed.", ["cause"])
LAG = Histogram(
    "kvseal_scrub_lag_seconds",
    "For each step that zeroed blocks, how long the oldest had been dirty.",
    buckets=[0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2, 5, 15],
)
GRANTED = Counter("kvseal_blocks_granted", "Blocks that were given to a request to fill.")
RECYCLED = Counter("kvseal_blocks_recycled", "Granted blocks that another boundary had last.")
AUDITS = Counter("kvseal_scrub_audits", "Zeroed blocks that were read back, and were zero.")
FAILED_AUDITS = Counter("kvseal_scrub_audit_failures", "Zeroed blocks that were not zero.")
VIOLATIONS = Counter(
    "kvseal_violations", "Requests stopped for a block that was not their boundary's.", ["check"]
)
PROMPT_TOKENS = Counter("kvseal_prompt_tokens", "Prompt tokens, by where their KV was.", ["tier"])
SELF_TESTS = Counter("kvseal_self_tests", "Runs of the engine's self-test.", ["result"])
SELF_TEST_PASSED = Gauge(
    "kvseal_self_test_last_pass_timestamp_seconds",
    "When the self-test last passed.",
    multiprocess_mode="max",
)
FAULT = Gauge(
    "kvseal_engine_fault",
    "1 once a fault has put the engine out of service.",
    multiprocess_mode="max",
)

# They start at zero, or an alert on their increase would miss the first.
for _metric, _values in (
    (SCRUBBED, Cause),
    (VIOLATIONS, ("scheduler", "worker")),
    (SELF_TESTS, ("passed", "failed", "inconclusive")),
    (PROMPT_TOKENS, (TIER, store.TIER, "none")),
):
    for _value in _values:
        _metric.labels(_value)


def export(ledger: Ledger) -> None:
    for state, count in ledger.states().items():
        BLOCKS.labels(state).set(count)
    tally = ledger.take_tally()
    for cause, count in tally.scrubbed.items():
        SCRUBBED.labels(cause).inc(count)
    for lag in tally.lags:
        LAG.observe(lag)
    GRANTED.inc(tally.granted)
    RECYCLED.inc(tally.recycled)


def count_prompt(label: str, tokens: int, in_engine: int, in_store: int, block: int) -> None:
    PROMPT_TOKENS.labels(TIER).inc(in_engine)
    PROMPT_TOKENS.labels(store.TIER).inc(in_store)
    PROMPT_TOKENS.labels("none").inc(tokens - in_engine - in_store)
    # As at the store: a hit for each block, and one miss where the run of hits ends.
    tenant = store.tenant(label).label
    store.HITS.labels(TIER, tenant).inc(in_engine // block)
    if tokens - in_engine > block:
        store.MISSES.labels(TIER, tenant, "absent").inc()

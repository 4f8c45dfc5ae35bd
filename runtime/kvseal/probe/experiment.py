"""The order of a probe's requests."""

import random
import time
from collections.abc import Callable
from datetime import UTC, datetime

from kvseal.probe import prompts
from kvseal.probe.client import Client, Passing, Unusable
from kvseal.probe.plan import MOST_REPLICAS, Plan
from kvseal.probe.result import Result
from kvseal.probe.samples import ARMS, Arm, Round, Sample, Tenant
from kvseal.probe.summary import cost
from kvseal.probe.verdict import Verdict, judge

Ask = Callable[[Tenant, prompts.Prompt], Sample]
Say = Callable[[str], None]

TENANTS: tuple[Tenant, Tenant] = ("a", "b")
MOST_FAILURES_IN_A_ROW = 3


def probe(client: Client, plan: Plan, say: Say) -> Result:
    """Raises `Unusable` unless there is enough to judge."""
    # Seeded by the system, so that no server can know a prompt or the order beforehand.
    rng = random.SystemRandom()
    started_at, started = datetime.now(UTC).replace(microsecond=0), time.monotonic()
    client.model = client.model or client.only_model()
    for tenant in TENANTS:
        client.ask(tenant, prompts.continuing(prompts.prefix(plan.words, rng), rng))
    if plan.replicas == 1 < client.replicas:
        plan = _for_fleet(plan, client.replicas)
        say(f"the server has {client.replicas} replicas, so {cost(plan)}")
    rounds, failures = _collect(client.ask, plan, rng, say)
    findings = judge(rounds, plan) if rounds else None
    # A reported hit is proof, however early the server then failed.
    if not findings or (len(rounds) < plan.fewest_rounds and findings.verdict != Verdict.LEAKING):
        raise Unusable(f"only {len(rounds)} of {plan.rounds} rounds were done: {failures[-1]}")
    return Result(
        url=str(client.target.address),
        model=client.model,
        started_at=started_at,
        seconds=round(time.monotonic() - started, 1),
        requests=client.requests,
        failed_rounds=len(failures),
        plan=plan,
        findings=findings,
        rounds=tuple(rounds),
    )


def play_round(ask: Ask, number: int, plan: Plan, rng: random.Random) -> Round:
    """Plant two prefixes, then time them and a new one, in random order.

    One tenant sends all three, so a tenant that is simply served faster shows no leak. The
    tenants take turns at that, so a leak shows whichever way it runs.
    """
    reader, other = TENANTS[number % 2], TENANTS[1 - number % 2]
    prefixes = {arm: prompts.prefix(plan.words, rng) for arm in ARMS}
    planters: list[tuple[Arm, Tenant]] = [("cross", other), ("own", reader)]
    for arm, tenant in rng.sample(planters, 2):
        for planting in range(plan.plantings):
            # Half of the other tenant's take detours, or they might all reach one replica.
            detour = planting if arm == "cross" and planting % 2 else 0
            ask(tenant, prompts.continuing(prefixes[arm], rng, detour))
    first, second, third = order = rng.sample(ARMS, 3)
    timed = {arm: ask(reader, prompts.continuing(prefixes[arm], rng)) for arm in order}
    return Round(
        reader=reader,
        order=(first, second, third),
        cold=timed["cold"],
        cross=timed["cross"],
        own=timed["own"],
    )


def _for_fleet(plan: Plan, replicas: int) -> Plan:
    """A fleet that routes gives every own prompt a hit, so one planting could clear a leak."""
    larger = plan.model_copy(update={"replicas": min(replicas, MOST_REPLICAS)})
    if larger.requests > plan.max_requests:
        raise Unusable(
            f"the server has {replicas} replicas, and reaching them takes {larger.requests} "
            "requests; raise --max-requests, or lower --rounds"
        )
    return larger


def _collect(
    ask: Ask, plan: Plan, rng: random.Random, say: Say
) -> tuple[list[Round], list[Unusable]]:
    """A round with a failure is dropped whole: a request sent again could hit on its first try."""
    rounds: list[Round] = []
    failures: list[Unusable] = []
    in_a_row, started = 0, time.monotonic()
    for attempt in range(1, plan.attempts + 1):
        try:
            rounds.append(play_round(ask, len(rounds), plan, rng))
        except Unusable as failure:
            say(f"round {len(rounds) + 1} is dropped: {failure}")
            failures.append(failure)
            in_a_row += 1
            if not isinstance(failure, Passing) or in_a_row == MOST_FAILURES_IN_A_ROW:
                break
            time.sleep(failure.wait)
            continue
        in_a_row, left = 0, plan.rounds - len(rounds)
        if not left:
            break
        seconds_left = left * (time.monotonic() - started) / attempt
        say(f"round {len(rounds)} of {plan.rounds} done, about {seconds_left:.0f} s left")
    return rounds, failures

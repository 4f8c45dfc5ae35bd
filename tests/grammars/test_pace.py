import itertools
from types import SimpleNamespace

from kvseal.engines.grammars import pace


def after(*steps):
    """A matcher whose steps took so many seconds."""
    matcher = SimpleNamespace()
    clock = itertools.chain.from_iterable((0, seconds) for seconds in steps).__next__
    fill = pace.timed(lambda _: None, 1 - 1 / pace.STEPS, clock)
    for _ in steps:
        fill(matcher)
    return matcher


def test_a_grammar_that_keeps_slowing_the_steps_is_ended_and_one_slow_step_is_borne():
    matchers = {"slow": after(*[0.9] * 20), "once": after(1.4, 0), "new": after()}
    assert pace.too_slow((name, name, one) for name, one in matchers.items()) == ["slow"]


def test_a_tenants_requests_share_one_allowance_and_its_slowest_end():
    many = [(f"acme {at}", "acme", after(*[0.2 + at / 100] * 50)) for at in range(4)]
    others = [("cheap", "acme", after(0.001)), ("other", "zephyr", after(*[0.4] * 50))]
    assert pace.too_slow(many + others) == ["acme 2", "acme 3"]

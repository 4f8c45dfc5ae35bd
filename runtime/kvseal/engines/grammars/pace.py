"""Finds the grammars that slow the steps which all tenants share.

An ambiguous grammar compiles at once, and then costs xgrammar more with each token. llguidance
limits its own steps, and outlines only looks them up.
"""

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from kvseal.engines.grammars import metrics
from kvseal.engines.grammars.patches import XGRAMMAR

TENANT_STEP_SECONDS = 0.5
# A matcher's pace is a moving average of its CPU time in a step, over about this many.
STEPS = 8
TOO_SLOW = "this request's grammar takes too long for each token; make it less ambiguous"


@functools.cache
def install() -> None:
    from xgrammar import GrammarMatcher

    # Each step fills one mask, so that is where the average moves on.
    for name, kept in (("fill_next_token_bitmask", 1 - 1 / STEPS), ("accept_token", 1)):
        XGRAMMAR.replace(GrammarMatcher, name, timed(getattr(GrammarMatcher, name), kept))


def timed(
    method: Callable[..., Any], kept: float, clock: Callable[[], float] = time.thread_time
) -> Callable[..., Any]:
    def call(matcher: Any, *args: Any, **kwargs: Any) -> Any:
        began = clock()
        result = method(matcher, *args, **kwargs)
        matcher.kvseal_pace = _pace(matcher) * kept + (clock() - began) / STEPS
        return result

    return call


def too_slow(matchers: Iterable[tuple[str, str, Any]]) -> list[str]:
    """Given each request's id, tenant and matcher: those of a tenant's slowest that must end."""
    spent: defaultdict[str, float] = defaultdict(float)
    ending = []
    for request_id, tenant, matcher in sorted(matchers, key=lambda one: _pace(one[2])):
        spent[tenant] += _pace(matcher)
        if spent[tenant] > TENANT_STEP_SECONDS:
            ending.append(request_id)
    metrics.TOO_SLOW.inc(len(ending))
    return ending


def _pace(matcher: Any) -> float:
    return getattr(matcher, "kvseal_pace", 0.0)

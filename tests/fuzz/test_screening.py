"""Real clients' requests, with each value in turn replaced by one of the wrong type."""

import json

import pytest

from kvseal.gate.refusal import Refusal
from kvseal.gate.screening.engines import ROUTES
from kvseal.gate.screening.rules import Options
from kvseal.gate.screening.screened import screen
from tests.gate.corpus import CORPUS

MADE_UP = "a_clients_secret"
ODD = [None, 1, MADE_UP, [], [[]], [MADE_UP], {}, {MADE_UP: {}}, [{"type": []}]]


def variants(value, place, seen):
    """The value with each of its parts replaced, but for parts of a kind that has been seen."""

    def others(part, *steps):
        inner = (*place, *steps)
        odd = [] if inner in seen else ODD
        seen.add(inner)
        return *odd, *variants(part, inner, seen)

    if isinstance(value, dict):
        kind = str(value.get("type"))
        for name, member in value.items():
            yield from (value | {name: other} for other in others(member, kind, name))
    elif isinstance(value, list):
        for at, item in enumerate(value):
            yield from ([*value[:at], other, *value[at + 1 :]] for other in others(item, "[]"))


@pytest.mark.parametrize("engine", ROUTES)
@pytest.mark.parametrize("known", [None, frozenset()])
def test_any_body_is_salted_or_refused_with_no_word_of_the_clients_in_the_log(engine, known):
    outcomes, logged, seen = set(), set(), set()
    for case in (case for case in CORPUS if case.body and engine in case.engines):
        route = ROUTES[engine].served[case.path.partition("?")[0]]
        for body in variants(json.loads(json.dumps(case.body)), [route.path], seen):
            try:
                result = screen(route, json.dumps(body).encode(), Options(engine_fields=known))
            except Refusal as refusal:
                logged.add(refusal.field)
                outcomes.add(refusal.status)
            else:
                assert json.loads(result.salted("salt"))["cache_salt"] == "salt"
                outcomes.add(200)
    assert outcomes == {200, 400}
    assert MADE_UP not in str(logged)

"""A short, seeded run of each fuzz target. `python -m tests.fuzz` runs one for longer."""

import random
import re

import pytest

from tests.fuzz.targets import SAMPLES, TARGETS

WORDS = [b"null", b"true", b"-1", b"1e999", b"9" * 5000, b'""', b"[]", b"{}", b'"\\ud800"']
WORDS += [b"\r\n", b"\0", b"\xff", b"%", b"%00", b"@", b":", "²".encode(), b""]


def mutated(chance, samples):
    data = chance.choice(samples)
    for _ in range(chance.randint(1, 3)):
        start = chance.randint(0, len(data))
        end = start + chance.choice((0, 1, 1, 8, len(data)))
        # Swapping a whole value leaves JSON valid, and so reaches the checks behind the parser.
        if (values := list(re.finditer(rb'"[^"]*"|\w+', data))) and chance.random() < 0.5:
            start, end = chance.choice(values).span()
        other = chance.choice(samples)[start : start + chance.randint(0, 64)]
        middle = chance.choice((chance.randbytes(1), chance.choice(WORDS), other))
        data = data[:start] + middle + data[end:]
    return data


@pytest.mark.parametrize("rounds", [2000, pytest.param(50_000, marks=pytest.mark.wide)])
@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_accepts_what_is_valid_and_refuses_the_rest_with_its_own_error(name, rounds):
    target, chance = TARGETS[name], random.Random(name)
    samples = SAMPLES[target]
    for data in (*samples, *(mutated(chance, samples) for _ in range(rounds))):
        target(data)

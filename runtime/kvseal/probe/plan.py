"""The size of a probe, fixed before the first request: peeking would raise the false-alarm rate."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from kvseal.probe.record import Record

MOST_ROUNDS = 200
MOST_REPLICAS = 100
# One to learn the model's name, and one as each tenant, which also warm the server.
OPENING_REQUESTS = 3

Api = Literal["chat", "completions"]


class Plan(Record):
    api: Api
    rounds: Annotated[int, Field(le=MOST_ROUNDS)]
    words: Annotated[int, Field(ge=64, le=200_000)]
    replicas: Annotated[int, Field(ge=1, le=MOST_REPLICAS)]
    alpha: Annotated[float, Field(ge=1e-9, le=0.05)]
    max_requests: int

    @model_validator(mode="after")
    def _can_reach_a_verdict(self) -> Self:
        if self.rounds < self.fewest_rounds:
            raise ValueError(
                f"a false-alarm rate of {self.alpha:g} needs at least {self.fewest_rounds} rounds"
            )
        if self.requests > self.max_requests:
            raise ValueError(
                f"{self.rounds} rounds take {self.requests} requests, and the budget is "
                f"{self.max_requests}; raise --max-requests, or lower --rounds"
            )
        return self

    @property
    def fewest_rounds(self) -> int:
        """n rounds that all point one way have a chance of 2**-n, and nothing has less."""
        return math.ceil(-math.log2(self.alpha))

    @property
    def plantings(self) -> int:
        """Enough to reach every replica in turn, and over 86% of them at random."""
        return 1 if self.replicas == 1 else 2 * self.replicas

    @property
    def requests_a_round(self) -> int:
        return 2 * self.plantings + 3

    @property
    def requests(self) -> int:
        return OPENING_REQUESTS + self.rounds * self.requests_a_round

    @property
    def attempts(self) -> int:
        """The rounds, and as many spares for failed ones as the budget allows."""
        affordable = (self.max_requests - OPENING_REQUESTS) // self.requests_a_round
        return min(self.rounds + max(3, self.rounds // 4), affordable)

    @property
    def most_requests(self) -> int:
        return OPENING_REQUESTS + self.attempts * self.requests_a_round


# Not the fields' own defaults, or a stored plan that lacks a field would be judged by a guess.
USUAL = Plan(api="chat", rounds=30, words=1000, replicas=1, alpha=0.001, max_requests=1000)

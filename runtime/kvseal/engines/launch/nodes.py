"""This pod's place in a replica of several, which its env gives."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from kvseal.core.errors import ConfigError
from kvseal.engines.settings import MOST_NODES

COUNT, RANK, LEADER = "KVSEAL_NODES", "KVSEAL_NODE_RANK", "KVSEAL_LEADER"
# The leader's: where its pods report and its ranks confirm, and where the engine's ranks meet.
REPORT_PORT, ENGINE_PORT = 29400, 29401
# A worker listens here while its replica serves, and answers a GET once that is over.
READY_PORT = 29402
# In the last words of a leader that stopped for a worker's sake.
FOLLOWED = "so its replica stops"
# In those of a pod whose scheduler raised, as it does too when another pod's rank has died.
RAISED = "a scheduler stopped with"


@dataclass(frozen=True)
class Nodes:
    count: int
    rank: int
    """The leader's is 0."""
    leader: str
    """A name or an address. Once the pods have met, it is the address."""

    @property
    def store(self) -> tuple[str, int]:
        return self.leader, REPORT_PORT


def from_env(env: Mapping[str, str] = os.environ) -> Nodes | None:
    """None in a replica of one pod."""
    count = _number(env, COUNT, range(1, MOST_NODES + 1), default="1")
    rank = _number(env, RANK, range(count), default="0" if count == 1 else "")
    if count == 1:
        return None
    if not env.get(LEADER):
        raise ConfigError(f"{COUNT} is {count}, so {LEADER} must be the leader's name or address")
    return Nodes(count, rank, env[LEADER])


def _number(env: Mapping[str, str], name: str, allowed: range, default: str) -> int:
    if (text := env.get(name) or default) not in map(str, allowed):
        raise ConfigError(f"{name} must be a whole number from {allowed[0]} to {allowed[-1]}")
    return int(text)

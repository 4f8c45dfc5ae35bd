"""When each fault strikes. A round has four lanes, which run side by side so that faults meet."""

import random
from typing import NamedTuple

# A pod that is killed while the API server is down, or amid a rollout, stays in its Service for a
# while. No product could help that, so those faults share a lane.
LANES = (
    ("swap_model", "kill_pod", "scale_up_and_down", "kill_api_server"),
    ("rotate_keys", "replace_keys", "purge_tenant", "purge_all"),
    ("kill_operator", "stall_store", "fail_store_over", "fill_store", "corrupt_store"),
    (
        *("send_explosive_grammars", "ask_for_too_many_sequences", "flood_with_connections"),
        *("leave_second_headers_unfinished", "revoke_key_during_upload", "block_tenant_mid_stream"),
    ),
)
# A rogue's connection would end with its pod, and say nothing of the gate. So these take turns.
ONE_AT_A_TIME = {"swap_model", "kill_pod", "scale_up_and_down", *LANES[3]}
FAULTS = [fault for lane in LANES for fault in lane]
# After these, a process is new and has had no time to leak. An operator that cannot renew its
# lease exits.
RESTARTS = {*LANES[0], "kill_operator"}


class Step(NamedTuple):
    wait: float
    fault: str
    seed: int


def round_of(seed, number, *, restarts):
    chance = random.Random(f"{seed} round {number}")
    lanes = [
        [
            Step(chance.uniform(1, 8), fault, chance.getrandbits(64))
            for fault in chance.sample(lane, len(lane))
        ]
        for lane in LANES
    ]
    return [[step for step in lane if restarts or step.fault not in RESTARTS] for lane in lanes]


def has_restarts(number, minutes):
    """The first rounds have them. The rest of the run shows whether memory grows."""
    return number <= max(1, minutes // 15)

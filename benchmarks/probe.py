"""How often the probe gives each verdict on simulated servers. Seeded: each run prints the same."""

import argparse

from benchmarks.probe_servers import (
    Fleet,
    beat,
    bursts,
    sized,
    stalls,
    verdicts,
    wandering,
    warming,
)

THREE = {"replicas": 3}
EIGHT = {"replicas": 8, "max_requests": 2000}
# The servers, and the probe's flags.
CASES = {
    "Isolated, with 20% noise": (Fleet(), {}),
    "Isolated, one request in ten stalls": (Fleet(load=stalls), {}),
    "Isolated, ever faster": (Fleet(load=warming), {}),
    "Isolated, wandering load": (Fleet(load=wandering), {}),
    "Isolated, bursts of load": (Fleet(load=bursts), {}),
    "Isolated, load in step with the rounds": (Fleet(load=beat), {}),
    "Isolated, one tenant served 3 times slower": (Fleet(slower_b=3), {}),
    "Isolated, 3 unequal replicas, wandering load": (Fleet(replicas=3, load=wandering), THREE),
    "Isolated, 3 replicas, `--replicas` left out": (Fleet(replicas=3), {}),
    "Caching off": (Fleet(caching=False), {}),
    "Leaking": (Fleet(leaking=1), {}),
    "Leaking, one request in ten stalls": (Fleet(leaking=1, load=stalls), {}),
    "Leaking in one direction": (Fleet(leaking=1, one_way=True), {}),
    "Leaking, 3 replicas": (Fleet(replicas=3, leaking=3), THREE),
    "Leaking, 3 replicas, `--replicas` left out": (Fleet(replicas=3, leaking=3), {}),
    "Isolated, 8 replicas that route": (Fleet(replicas=8, routed=True), EIGHT),
    "Leaking, 8 replicas that route": (Fleet(replicas=8, leaking=8, routed=True), EIGHT),
    "The same, behind a gateway that hides their number": (
        Fleet(replicas=8, leaking=8, routed=True),
        {},
    ),
    "One replica of 3 leaks": (Fleet(replicas=3, leaking=1), THREE),
    "One replica of 3 leaks, `--rounds 100`": (
        Fleet(replicas=3, leaking=1),
        THREE | {"rounds": 100, "max_requests": 2000},
    ),
    "One replica of 3 leaks, and reports cached tokens": (
        Fleet(replicas=3, leaking=1, counts="true"),
        THREE,
    ),
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.probe", description=__doc__)
    parser.add_argument("--runs", type=int, default=5000, help="for each row (default: 5000)")
    runs = parser.parse_args().runs
    print("| Simulated server | Leaking | Inconclusive | Isolated |\n|---|---|---|---|")
    for name, (fleet, flags) in CASES.items():
        seen = verdicts(fleet, sized(**flags), runs)
        shares = (f"{seen[each] / runs:.2%}" for each in ("leaking", "inconclusive", "isolated"))
        print(f"| {name} | {' | '.join(shares)} |", flush=True)


if __name__ == "__main__":
    main()

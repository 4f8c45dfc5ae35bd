"""Runs a command in a network that has only loopback.

Engines on several nodes listen on every address and ask for no key, so they run nowhere else.
"""

import os
import sys

from pyroute2 import IPRoute

UNSHARE = ("unshare", "--user", "--map-root-user", "--net")


def in_own_network(*command: str) -> list[str]:
    return [*UNSHARE, sys.executable, "-m", "devcluster.own_network", *command]


if __name__ == "__main__":
    with IPRoute() as ip:
        ip.link("set", index=1, state="up")
    os.execvp(sys.argv[1], sys.argv[1:])  # noqa: S606

"""The gate on IPv6. Those that listen on every address do so in a network of their own."""

import subprocess
import sys

import pytest

from kvseal.gate.ports.listener import source_of

BOTH_FAMILIES = """
import fcntl, socket, struct
from tests.gate.rig import started
from tests.gate.streaming import RESUMABLE, after, numbered, numbers, read_events

with socket.socket() as control:  # SIOCSIFFLAGS, with IFF_UP
    fcntl.ioctl(control, 0x8914, struct.pack("16sH22x", b"lo", 1))
pod = {"KVSEAL_POD_IP": "::1"}
with started("--host=::", env=pod) as holder:
    for holder.host in ("127.0.0.1", "::1"):
        assert holder.ask().status == 200
        socket.create_connection((holder.host, holder.admin_port)).close()
    holder.engine.stream(*numbered(3))
    [first] = read_events(holder.send(headers=RESUMABLE), 1)
    with started("--host=::", env=pod, replica_of=holder) as other:
        assert numbers(read_events(other.send(headers=after(first)))) == [2, 3]
"""


@pytest.mark.engine
def test_on_every_address_the_gate_serves_both_families_and_replicas_meet_over_ipv6():
    alone = ["unshare", "--user", "--map-root-user", "--net"]
    done = subprocess.run([*alone, sys.executable, "-c", BOTH_FAMILIES], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_connections_are_counted_by_ipv4_address_or_by_ipv6_network():
    assert source_of("::ffff:10.0.0.7") == source_of("10.0.0.7") != source_of("::ffff:10.0.0.8")
    assert source_of("fd00::1") == source_of("fd00::2%eth0") != source_of("fd00:0:0:1::1")

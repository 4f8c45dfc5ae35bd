import os
import signal
import socket
from pathlib import Path

import pytest

from kvseal.engines.launch.nodes import READY_PORT
from tests.conformance.blocks import Blocks
from tests.conformance.restart import Restart
from tests.conformance.steps import cache
from tests.support.processes import eventually, listening
from tests.vllm.pod import set_policy


class TestBlocks(Blocks):
    def test_a_prompt_leaves_its_own_state_on_each_node(self, engine, salt):
        _, blocks = cache(engine, salt)
        ((on_leader, on_worker),) = blocks.values()
        assert None not in (on_leader, on_worker)
        assert on_leader != on_worker

    def test_the_worker_is_ready_and_the_leader_reports_what_it_has_mounted(self, engine, env):
        eventually(lambda: listening(READY_PORT))
        engine.status()
        (worker,) = engine.workers
        assert (worker["name"], worker["policy"]) == (socket.gethostname(), set_policy(env).digest)


class TestRestart(Restart):
    @pytest.mark.ends_engine
    def test_a_killed_worker_ends_its_leader(self, first):
        os.killpg(first.engine.worker.pid, signal.SIGKILL)
        assert first.engine.process.wait(180) != 0

    @pytest.mark.ends_engine
    def test_the_worker_then_zeroes_its_pool_and_stops_too(self, second):
        assert second.worker.wait(120) == 0
        assert Path(f"{second.socket_path}.1.at-stop").read_text() == "{}"

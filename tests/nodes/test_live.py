import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from devcluster.own_network import in_own_network
from tests.nodes.replicas import SHAPES

pytestmark = [pytest.mark.wide, pytest.mark.xdist_group("nodes"), pytest.mark.timeout(2400)]


def pytest_on(folder, tmp_path):
    command = [sys.executable, "-m", "pytest", str(Path(__file__).with_name(folder)), "-n0", "-q"]
    more = shlex.split(os.environ.get("INSIDE", ""))
    return [*command, f"--basetemp={tmp_path}", "--tb=short", *more]


@pytest.mark.engine
@pytest.mark.parametrize("shape", SHAPES)
def test_a_pipeline_on_two_nodes_passes_the_conformance_suite(shape, tmp_path):
    command, env = in_own_network(*pytest_on("live", tmp_path)), os.environ | {"SHAPE": shape}
    assert subprocess.run(command, env=env, check=False).returncode == 0


@pytest.mark.cluster
@pytest.mark.parametrize("engine_type", ["vLLM", "SGLang"])
def test_two_pods_are_purged_swapped_and_killed_and_pass_the_suite(engine_type, tmp_path):
    command, env = pytest_on("on_cluster", tmp_path), os.environ | {"ENGINE": engine_type}
    assert subprocess.run(command, env=env, check=False).returncode == 0

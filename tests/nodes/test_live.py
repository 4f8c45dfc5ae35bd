import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from devcluster.own_network import in_own_network
from tests.nodes.replicas import SHAPES

pytestmark = [pytest.mark.engine, pytest.mark.wide, pytest.mark.xdist_group("nodes")]


@pytest.mark.timeout(2400)
@pytest.mark.parametrize("shape", SHAPES)
def test_an_engine_on_two_nodes_passes_the_conformance_suite(shape, tmp_path):
    command = [sys.executable, "-m", "pytest", str(Path(__file__).with_name("live")), "-n0", "-q"]
    command += [f"--basetemp={tmp_path}", "--tb=short", *shlex.split(os.environ.get("INSIDE", ""))]
    env = os.environ | {"SHAPE": shape}
    assert subprocess.run(in_own_network(*command), env=env, check=False).returncode == 0

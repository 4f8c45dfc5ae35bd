"""`make demo`, whole. No other test on the dev cluster needs the hub's models."""

import subprocess
import sys

import pytest

from devcluster.setup.cache import CHECKOUT

pytestmark = [pytest.mark.cluster, pytest.mark.wide, pytest.mark.xdist_group("demo")]


@pytest.mark.timeout(1800)
def test_every_claim_of_the_demo_holds():
    command = [sys.executable, "-m", "devcluster", "demo"]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ok: zephyr got none through kvseal" in done.stdout
    assert "ok: every second turn hit" in done.stdout
    assert done.stdout.rstrip().endswith("Done")

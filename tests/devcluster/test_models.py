"""The download of the models that the demo and the tests serve."""

import subprocess
import sys
from pathlib import Path

import pytest

from devcluster.setup.cache import CHECKOUT
from tests.operator.space import STAND_IN, write_model
from tests.support.processes import eventually, free_port, listening, running

COMMIT = "c" * 40
# In a new process, since the hub's client reads its endpoint on import.
DOWNLOAD = """
from devcluster.setup import models
models.MODEL = models.OTHER_MODEL = "acme/private"
print(models.model_folder("acme/private"))
"""


@pytest.mark.engine
def test_the_models_come_from_a_mirror_that_lists_no_tree(tmp_path):
    served = write_model(tmp_path / "hub" / COMMIT, "weights")
    wanted = {path.name: path.read_bytes() for path in served.iterdir()}
    (served / "pytorch_model.bin").write_text("the same weights, pickled")
    (served.parent / "main").write_text(COMMIT)
    port = free_port()
    mirror = [sys.executable, STAND_IN / "hub.py", served.parent, "127.0.0.1", port, "hf_right"]
    env = {
        "HOME": str(tmp_path),
        "HF_ENDPOINT": f"http://127.0.0.1:{port}",
        "HF_TOKEN": "hf_right",
    }
    with running(mirror, tmp_path / "log"):
        eventually(lambda: listening(port))
        command = [sys.executable, "-c", DOWNLOAD]
        folder = subprocess.check_output(command, env=env, cwd=CHECKOUT, text=True).strip()
    assert {path.name: path.read_bytes() for path in Path(folder).iterdir()} == wanted

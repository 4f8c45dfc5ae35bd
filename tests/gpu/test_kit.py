"""The kit runs with nothing but torch, Triton and NumPy, and no network."""

import os
import subprocess
import sys
import tarfile
from importlib.metadata import distribution

import pytest

from devcluster import gpu_kit
from devcluster.setup.tritons import triton_package

pytestmark = [pytest.mark.engine, pytest.mark.wide]
# With what torch needs, and `packaging`, which every image with torch has.
INSTALLED = "torch numpy typing_extensions sympy mpmath filelock networkx jinja2 packaging"


def test_the_kit_is_small_and_runs_on_a_bare_machine(tmp_path):
    gpu_kit.pack(archive := tmp_path / "kit.tar.gz")
    with tarfile.open(archive) as tar:
        assert sum(entry.size for entry in tar) < 64 << 20
        assert any("_cffi_backend.cpython-312" in entry.name for entry in tar)
        tar.extractall(tmp_path, filter="data")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    [site] = tmp_path.glob("bare/lib/*/site-packages")
    (site / "triton.pth").write_text(str(triton_package(oldest=True)))
    for one in map(distribution, INSTALLED.split()):
        for top in {file.parts[0] for file in one.files} - {"..", "__pycache__"}:
            (site / top).symlink_to(one.locate_file(top))
    env = {"PYTHON": str(tmp_path / "bare/bin/python"), "PATH": os.environ["PATH"]}
    env |= {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    offline = ["unshare", "--user", "--net", tmp_path / gpu_kit.NAME / "run"]
    ran = subprocess.run(
        [*offline, "--device=cpu", "--pool-mib=16"], env=env, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert " 0 failed" in ran.stdout
    assert " passed" in ran.stdout.splitlines()[-1]

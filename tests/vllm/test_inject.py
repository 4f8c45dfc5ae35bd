import os
import re
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest

from kvseal.cli import main
from kvseal.engines.launch.bootstrap import MINIMUM
from tests.store.servers import Server
from tests.vllm.pod import python

pytestmark = pytest.mark.engine

CHECKOUT = Path(__file__).parents[2]
USE = "import kvseal, kvseal.store.entries; kvseal.Keyring.generate().identity_key('x')"
STORE = """
import kvseal
cache = kvseal.SealedCache.connect("{url}", kvseal.Keyring.generate(), epoch=10**9)
acme = kvseal.Boundary(tenant="a", model="m", weights="w", tokenizer="t", revision="r", region="l")
assert cache.put(acme, [1], b"state") and cache.put(acme, [1], b"state" * 100_000)
print(bytes(cache.get(acme, [1]))[-5:].decode(), cache.purge(all=True))
"""


def install(python, *what):
    pip = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", python]
    subprocess.run([*pip, *what], check=True)


def run(python, code, runtime):
    env = {"PYTHONPATH": str(runtime)}
    return subprocess.run([python, "-c", code], env=env, cwd="/", capture_output=True, text=True)


@pytest.fixture
def bare(tmp_path):
    """The Python of an image with no packages."""
    venv.create(tmp_path / "image", symlinks=True)
    return tmp_path / "image/bin/python3"


def site_packages(python):
    return next(python.parents[1].glob("lib/python3*/site-packages"))


def test_the_engine_has_no_kvseal_until_it_is_injected(runtime):
    assert "No module named 'kvseal'" in run(python(), "import kvseal", "").stderr
    assert run(python(), USE, runtime).stderr == ""


def test_an_image_with_no_packages_gets_all_that_kvseal_needs(bare, runtime):
    assert run(bare, USE, runtime).stderr == ""


@pytest.mark.parametrize("name", ["cryptography", "prometheus_client", "_cffi_backend"])
def test_the_engines_own_packages_are_not_shadowed(runtime, name):
    where = f"import {name}; print({name}.__file__)"
    with_kvseal = run(python(), f"import kvseal; {where}", runtime).stdout
    assert with_kvseal == run(python(), where, "").stdout != ""


def test_a_dependency_that_is_too_old_is_named(bare, runtime):
    info = site_packages(bare) / "cryptography-3.4.8.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: cryptography\nVersion: 3.4.8\n")
    result = run(bare, USE, runtime)
    assert result.returncode == 1
    assert result.stderr.startswith("kvseal: the engine's image has cryptography 3.4.8")


def test_the_store_works_in_an_image_with_no_packages(bare, runtime, tmp_path):
    with Server("redis", tmp_path, "--requirepass", "secret") as server:
        code = STORE.format(url=server.url.replace("//", "//:secret@") + "/2?timeout=30")
        assert run(bare, code, runtime).stdout == "state 1\n"


def test_a_build_for_another_python_is_explained(bare, tmp_path):
    main(["inject", str(tmp_path / "runtime")])
    for build in (tmp_path / "runtime").rglob("_cffi_backend.*"):
        build.rename(build.with_name("_cffi_backend.cpython-399-x86_64-linux-gnu.so"))
    result = run(bare, USE, tmp_path / "runtime")
    assert "install cryptography in the engine's image" in result.stderr.splitlines()[-1]


def test_the_minimum_versions_are_those_that_the_package_declares():
    declared = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"]
    plain = {re.sub(r"\[.*]", "", line).replace("-", "_") for line in declared}
    assert {f"{name}>={version}" for name, version in MINIMUM.items()} <= plain


def test_injecting_again_replaces_the_copy_and_nothing_else(bare, tmp_path):
    target = tmp_path / "runtime"
    assert main(["inject", str(target)]) == 0
    (target / "notes").write_text("mine")
    (stale := target / "kvseal.d/kvseal/stale.py").touch()
    assert main(["inject", str(target)]) == 0
    assert not stale.exists()
    assert (target / "notes").read_text() == "mine"
    assert run(bare, USE, target).stderr == ""


def test_a_target_that_cannot_be_written_is_named(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["inject", str(tmp_path / "file")]) == 1
    assert f"cannot inject into {tmp_path / 'file'}: Not a directory" in capsys.readouterr().err


def test_an_installed_wheel_injects_itself(bare, tmp_path):
    installed = tmp_path / "installed"
    install(sys.executable, "--no-deps", "--target", installed, CHECKOUT)
    (installed / "kvseal/from_the_wheel.py").touch()
    env = {**os.environ, "PYTHONPATH": str(installed)}
    subprocess.run([installed / "bin/kvseal", "inject", tmp_path / "runtime"], env=env, check=True)
    assert run(bare, f"{USE}; import kvseal.from_the_wheel", tmp_path / "runtime").stderr == ""

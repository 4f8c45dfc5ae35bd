"""What can be checked of the image and the workflow without a builder or a runner."""

import re
import subprocess
import sys

import pytest

from devcluster.setup.cache import CHECKOUT

DOCKERFILE = (CHECKOUT / "Dockerfile").read_text()


def uv(*args):
    command = [sys.executable, "-m", "uv", "--offline", *args]
    return subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)


@pytest.fixture(scope="module")
def lock(tmp_path_factory):
    file = tmp_path_factory.mktemp("image") / "pylock.toml"
    uv("export", "--frozen", "--no-dev", "--no-emit-project", "-o", file).check_returncode()
    return file


@pytest.mark.engine
@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_the_lock_has_every_wheel_that_the_dockerfile_asks_for(lock, machine):
    platform = machine + re.search(r"-manylinux_\d+_\d+", DOCKERFILE)[0]
    for python in re.search(r'ARG ENGINE_PYTHONS="(.+)"', DOCKERFILE)[1].split():
        result = uv(
            *("pip", "install", "--dry-run", "--only-binary=:all:", "--requirement", lock),
            *("--target", lock.with_name("site"), "--python", sys.executable),
            *("--python-platform", platform, "--python-version", python),
        )
        assert result.returncode == 0, result.stderr
        assert "+ cffi" in result.stderr


def test_every_action_of_anothers_is_pinned_to_a_commit():
    text = "".join(path.read_text() for path in (CHECKOUT / ".github").rglob("*.yaml"))
    actions = re.findall(r"uses: (?!\./)(\S+)", text)
    assert actions
    assert [one for one in actions if not re.search(r"@[0-9a-f]{40}$", one)] == []

"""A container of the dev node, without the node."""

import asyncio
import contextlib

import pytest

from devcluster.node import process
from devcluster.node.container import Container
from devcluster.node.images import Image
from devcluster.setup.programs import program

POLITE = ["/bin/sh", "-c", "trap 'exit 7' TERM; sleep 60 & wait"]


@pytest.mark.engine
def test_one_that_is_stopped_as_it_starts_gets_its_sigterm(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "entered", contextlib.nullcontext)
    # On a busy machine, the shell may need longer than usual to set its trap.
    monkeypatch.setattr(process, "HEAD_START_SECONDS", 5)
    launch = process.Launch(POLITE, {"PATH": "/usr/bin:/bin"}, [], "pod", "/tmp", 1000, 1000, True)
    spec = {"name": "engine", "image": "polite", "terminationMessagePolicy": "File"}
    container = Container(spec, tmp_path, lambda: None)
    container.message.touch()

    async def start(_):
        image = Image(name="polite", digest=f"sha256:{'1' * 64}", paths=[], env={})
        return image, process.Process(program("bwrap"), launch, 0, container.log)

    async def start_and_stop():
        await asyncio.gather(
            container.run(start, "127.0.0.1", "Always", 20), container.stop("127.0.0.1", 20)
        )

    asyncio.run(start_and_stop())
    assert container.exit_code == 7


@pytest.mark.engine
def test_an_images_limits_bind_its_containers(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "entered", contextlib.nullcontext)
    command, env = ["/bin/sh", "-c", "ulimit -Hn"], {"PATH": "/usr/bin:/bin"}
    launch = process.Launch(command, env, [], "pod", "/tmp", 1000, 1000, True, ["--nofile=77"])

    async def run():
        return await process.Process(program("bwrap"), launch, 0, tmp_path / "log").wait()

    assert (asyncio.run(run()), (tmp_path / "log").read_text()) == (0, "77\n")

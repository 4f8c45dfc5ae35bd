"""Starts that must fail, each with its cause as the last line."""

import pytest

from tests.conformance.flavour import FORKING, declare_plugin
from tests.sglang.pod import launcher
from tests.vllm.pod import python as vllm_python
from tests.vllm.test_launcher import last_line

pytestmark = pytest.mark.engine


@pytest.fixture
def path(sockets):
    return sockets / "refused.sock"


def test_a_refused_flag_is_named(env, path):
    assert "--enable-hierarchical-cache" in last_line(launcher(path, "--enable-hier"), env)


def test_an_image_of_another_engine_is_named_as_the_cause(env, path):
    _, *args = launcher(path)
    assert last_line([vllm_python(), *args], env).startswith("kvseal: SGLang is not installed")


@pytest.mark.wide
def test_an_sglang_whose_scheduler_lacks_a_hook_does_not_start(env, path, tmp_path):
    """Only the check at the start can notice this one: kvseal overrides it, and never calls it."""
    declare_plugin(tmp_path, "sglang.srt.plugins", "renamer")
    (tmp_path / "renamer.py").write_text("""
def register():
    from sglang.srt.managers.scheduler import Scheduler
    del next(one for one in Scheduler.__mro__ if "flush_cache" in vars(one)).flush_cache
""")
    env = env | FORKING | {"PYTHONPATH": f"{env['PYTHONPATH']}:{tmp_path}"}
    line = last_line(launcher(path), env)
    assert line.startswith("kvseal: this SGLang lacks a hook")
    assert "flush_cache" in line

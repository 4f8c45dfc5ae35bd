"""Runs the tests of `inside` against the makers' vLLM, and against the one that serves."""

from pathlib import Path

import pytest

from devcluster.images import makers_model_infos
from devcluster.setup.makers import VERSION, WHEELS, makers_package
from devcluster.setup.models import tiny_model
from devcluster.setup.tritons import triton_package
from tests.conformance import inside
from tests.vllm.pod import engine_env, python

pytestmark = pytest.mark.engine

OTHERS = [pytest.param(one, marks=pytest.mark.wide) for one in (*WHEELS, "cpu") if one != VERSION]


@pytest.mark.parametrize("build", [pytest.param(VERSION, id="makers"), *OTHERS])
def test_inside_vllm(build, runtime, store, tmp_path):
    path, more = [runtime], {}
    if build != "cpu":
        path, more = [runtime, makers_package(build)], {"model_infos": makers_model_infos(build)}
    env = engine_env(tmp_path, **more)
    env |= {"MODEL": str(tiny_model()), "KVSEAL_STORE_URL": f"{store.url}?timeout=60"}
    env["TRITON_PACKAGE"] = str(triton_package())
    marks = ("-m", "not wide") if build == VERSION else ()
    inside.run(python(), Path(__file__).with_name("inside"), env, path, tmp_path, *marks)

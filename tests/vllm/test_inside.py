"""Runs the tests of `inside` against the makers' latest vLLM, and against the one that serves."""

from pathlib import Path

import pytest

from devcluster.images import MAKERS_MODEL_INFOS
from devcluster.setup.makers import makers_package
from devcluster.setup.models import tiny_model
from devcluster.setup.tritons import triton_package
from tests.conformance import inside
from tests.vllm.pod import engine_env, python

pytestmark = pytest.mark.engine


@pytest.mark.parametrize("build", ["makers", pytest.param("cpu", marks=pytest.mark.wide)])
def test_inside_vllm(build, runtime, store, tmp_path):
    path, more = [runtime], {}
    if build == "makers":
        path, more = [runtime, makers_package()], {"model_infos": MAKERS_MODEL_INFOS}
    env = engine_env(tmp_path, **more)
    env |= {"MODEL": str(tiny_model()), "KVSEAL_STORE_URL": f"{store.url}?timeout=60"}
    env["TRITON_PACKAGE"] = str(triton_package())
    inside.run(python(), Path(__file__).with_name("inside"), env, path, tmp_path)

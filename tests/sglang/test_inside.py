"""Runs the tests of `inside`: with overlap on and off, and, as a wide test, with pages of one."""

import json
from pathlib import Path

import pytest

from devcluster.setup.models import tiny_model
from devcluster.setup.sglang import CPU_ARGS
from tests.conformance import inside
from tests.sglang.pod import engine_env, python

pytestmark = pytest.mark.engine


@pytest.mark.parametrize(
    "marks",
    [pytest.param("not wide", id="usual"), pytest.param("wide", marks=pytest.mark.wide)],
)
def test_inside_sglang(marks, runtime, tmp_path):
    env = engine_env(tmp_path, DEVICE_ARGS=json.dumps(CPU_ARGS), MODEL=str(tiny_model()))
    inside.run(python(), Path(__file__).with_name("inside"), env, [runtime], tmp_path, "-m", marks)

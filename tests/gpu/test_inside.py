"""Runs the tests of `inside`, which need Triton, with no GPU."""

import os
import sys
from pathlib import Path

import pytest

from devcluster.setup.tritons import triton_package
from tests.conformance import inside

pytestmark = pytest.mark.engine
FOLDER = Path(__file__).with_name("inside")
OLDEST = pytest.param(True, id="oldest", marks=pytest.mark.wide)


def run(oldest, tmp_path, chosen, **env):
    env |= {"PATH": os.environ["PATH"], "TRITON_HOME": str(tmp_path)}
    inside.run(sys.executable, FOLDER, env, [triton_package(oldest=oldest)], tmp_path, "-k", chosen)


@pytest.mark.parametrize("oldest", [pytest.param(False, id="latest"), OLDEST])
def test_the_kernels_under_tritons_interpreter(oldest, tmp_path):
    run(oldest, tmp_path, "not compiled", TRITON_INTERPRET="1")


@pytest.mark.wide
@pytest.mark.parametrize("oldest", [pytest.param(False, id="latest"), OLDEST])
def test_the_kernels_under_tritons_compiler(oldest, tmp_path):
    run(oldest, tmp_path, "compiled")

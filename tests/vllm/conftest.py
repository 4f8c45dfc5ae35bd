import pytest

from tests.conformance.fixtures import *  # noqa: F403
from tests.conformance.flavour import Flavour
from tests.vllm import pod
from tests.vllm.pod import launcher, serving

# Its worker is then not a process apart, as on a single GPU.
ONE_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}

# test_inside.py runs those, in the engine's Python.
collect_ignore = ["inside"]


@pytest.fixture(scope="package")
def flavour():
    return Flavour(
        blocks=8,
        env=pod.engine_env,
        inspectable=pod.inspectable,
        first=lambda path, log, env: serving(launcher(path), path, log, env | ONE_PROCESS),
        second=lambda path, log, env: serving(
            launcher(path, "--enable-prompt-embeds"), path, log, env
        ),
        stock=lambda path, log, env: serving(
            pod.stock(path), path, log, env | ONE_PROCESS | {"VLLM_SERVER_DEV_MODE": "1"}
        ),
        flush="/reset_prefix_cache",
        stop_field="stop_reason",
    )

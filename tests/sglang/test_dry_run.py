"""SGLang's dry run: with no device, as a Job has it beside GPUs, and on its CPU engine."""

import pytest

from devcluster.setup.sglang import CPU_ARGS
from tests.conformance import recipes
from tests.conformance.dry_runs import FP8, GPTQ, MOVED_HOOK, QWEN3_NEXT, reports
from tests.sglang.pod import engine_env, python

pytestmark = [pytest.mark.engine, pytest.mark.xdist_group("sglang-dry-run")]

SOUND = {
    "plain": ([], {}),
    "no use for the store": (["--disable-radix-cache"], {}),
    "tools": (["--tool-call-parser=qwen", "--context-length=4096"], {}),
}
FOR_GPUS = {
    "two": (["--tp-size=2", "--kv-cache-dtype=fp8_e4m3", "--attention-backend=fa3"], {}),
    "hybrid": ([], QWEN3_NEXT),
    "quantized": ([], FP8),
    "other kernel": (["--quantization=gptq_marlin"], GPTQ),
}
# What each one's refusal says comes last.
MISTAKES = {
    "vLLM's flag": (["--max-model-len=8"], {}, "unrecognized arguments: --max-model-len"),
    "bad value": (["--dtype=bf17"], {}, "invalid choice: 'bf17'"),
    "too long": (["--context-length=9000"], {}, "context_length (9000)"),
    "unknown model": ([], {"architectures": ["Novel"], "model_type": "novel"}, "novel"),
    "refused flag": (["--log-requests"], {}, "is refused"),
    "embedding model": (["--is-embedding"], {}, "embedding"),
    "n-grams": (["--speculative-algorithm=NGRAM"], {}, "every tenant's text"),
}


@pytest.fixture(scope="module", params=["none", pytest.param("cpu", marks=pytest.mark.wide)])
def judged(request, runtime, sockets, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    env = engine_env(folder, PYTHONPATH=runtime, CUDA_VISIBLE_DEVICES="")
    cases = SOUND | {name: case[:2] for name, case in MISTAKES.items()}
    if request.param == "cpu":
        cases = {name: ([*CPU_ARGS, *flags], config) for name, (flags, config) in cases.items()}
    else:
        cases |= FOR_GPUS | recipes.cases("SGLang")
        env.pop("SGLANG_USE_CPU_ENGINE", None)
    return reports(python(), "sglang", env, cases, folder, sockets)


def test_a_sound_spec_passes_even_if_it_needs_gpus(judged):
    """With no device, those include the makers' recipes."""
    sound = {name: judged[name] for name in judged.keys() - MISTAKES.keys()}
    assert sound == {name: {"passed": True} for name in sound}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_refused_with_its_cause(judged, name):
    assert MISTAKES[name][2] in judged[name]["error"]


@pytest.mark.wide
def test_a_release_that_has_moved_a_hook_is_refused(runtime, sockets, tmp_path):
    env, first = engine_env(tmp_path, PYTHONPATH=runtime), MOVED_HOOK.format("sglang")
    judged = reports(python(), "sglang", env, SOUND, tmp_path, sockets, first)
    assert "sglang.moved is missing" in judged["plain"]["error"]

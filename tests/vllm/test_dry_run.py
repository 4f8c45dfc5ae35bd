"""vLLM's dry run: the makers' build with no GPU, as a Job has it, and the CPU build."""

import os

import pytest

from devcluster.images import MAKERS_MODEL_INFOS
from devcluster.setup.makers import VERSION, makers_package
from tests.conformance import recipes
from tests.conformance.dry_runs import (
    FP8,
    GPTQ,
    MISTRAL_FORMAT,
    MOVED_HOOK,
    OWN_CODE,
    QWEN3_NEXT,
    reports,
)
from tests.vllm.pod import engine_env, python

pytestmark = [pytest.mark.engine, pytest.mark.wide, pytest.mark.xdist_group("vllm-dry-run")]

TOOLS = ["--enable-auto-tool-choice", "--tool-call-parser"]
SOUND = {
    "plain": ([], {}),
    "no use for its store": (["--no-enable-prefix-caching"], {}),
    "tools": ([*TOOLS, "hermes", "--max-model-len=4096"], {}),
    "known by its weights' names": ([], MISTRAL_FORMAT),
}
FOR_GPUS = {
    "two": (["--tensor-parallel-size=2", "--kv-cache-dtype=fp8"], {}),
    "sleep": (["--enable-sleep-mode", "--mm-processor-device=cuda"], {}),
    "quantized": ([], FP8),
    "other kernel": (["--quantization=gptq_marlin"], GPTQ),
}
# What each one's refusal says comes last.
MISTAKES = {
    "unknown flag": (["--max-model-length=8"], {}, "unrecognized arguments: --max-model-length"),
    "bad value": (["--dtype=bf16"], {}, "invalid choice: 'bf16'"),
    "absent file": (["--chat-template=/templates/chat.jinja"], {}, "/templates/chat.jinja"),
    "no parser": (TOOLS[:1], {}, "requires --tool-call-parser"),
    "unknown parser": ([*TOOLS, "hermess"], {}, "invalid tool call parser: hermess"),
    "too long": (["--max-model-len=9000"], {}, "max_model_len (9000)"),
    "odd split": (["--tensor-parallel-size=3"], {}, "must be divisible"),
    "no experts": (["--enable-expert-parallel"], {}, "Number of experts"),
    "unknown model": ([], {"architectures": ["Novel"], "model_type": "novel"}, "novel"),
    "no code": (["--trust-remote-code"], {"architectures": ["Novel"]}, "are not supported"),
    "refused flag": (["--enable-log-requests"], {}, "is refused"),
    "not with a store": (["--kv-sharing-fast-prefill"], {}, "the sealed store does not work"),
}
UNJUDGED = {"no config": ([], None), "own code": (["--trust-remote-code"], OWN_CODE)}
MTP = {
    "architectures": ["DeepseekV3ForCausalLM"],
    **{"model_type": "deepseek_v3", "num_nextn_predict_layers": 1},
}


def environment(build, runtime, folder):
    if build == "cpu":
        return engine_env(folder, PYTHONPATH=runtime)
    # vLLM takes itself for a CPU build by its version.
    (about := folder / f"vllm-{VERSION}.dist-info").mkdir()
    (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: vllm\nVersion: {VERSION}\n")
    path = os.pathsep.join(map(str, (runtime, folder, makers_package())))
    return engine_env(folder, MAKERS_MODEL_INFOS, PYTHONPATH=path, CUDA_VISIBLE_DEVICES="")


@pytest.fixture(scope="module", params=["makers", "cpu"])
def build(request):
    return request.param


@pytest.fixture(scope="module")
def judged(build, runtime, sockets, tmp_path_factory):
    folder = tmp_path_factory.mktemp(build)
    cases = SOUND | UNJUDGED | {name: case[:2] for name, case in MISTAKES.items()}
    cases |= FOR_GPUS if build == "makers" else {}
    return reports(python(), "vllm", environment(build, runtime, folder), cases, folder, sockets)


def test_a_sound_spec_is_judged_to_its_end_and_passes(judged):
    assert [judged[name] for name in SOUND] == [{"passed": True}] * len(SOUND)


def test_what_only_a_gpu_could_judge_is_not_refused(judged):
    assert not [judged[name] for name in FOR_GPUS.keys() & judged if "error" in judged[name]]


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_refused_with_its_cause(judged, name):
    assert MISTAKES[name][2] in judged[name]["error"]


def test_a_model_with_no_config_file_is_left_for_the_pod(judged):
    assert "no config.json" in judged["no config"]["unjudged"]


def test_a_model_whose_own_code_needs_a_gpu_is_left_for_the_pod(judged):
    assert "own code" in judged["own code"]["unjudged"]


def test_each_of_the_makers_recipes_passes_with_a_store_and_without(runtime, sockets, tmp_path):
    env, cases = (
        environment("makers", runtime, tmp_path),
        recipes.cases("vLLM", {"glm-5.2-vllm": MTP}),
    )
    judged = reports(python(), "vllm", env, cases, tmp_path, sockets)
    assert len(judged) == 22
    assert {name: one for name, one in judged.items() if one != {"passed": True}} == {}


def test_a_hybrid_model_is_not_refused(build, runtime, sockets, tmp_path):
    env, cases = environment(build, runtime, tmp_path), {"hybrid": ([], QWEN3_NEXT)}
    assert reports(python(), "vllm", env, cases, tmp_path, sockets)["hybrid"] == {"passed": True}


def test_a_release_that_has_moved_a_hook_is_refused_with_no_gpu(runtime, sockets, tmp_path):
    env, first = environment("makers", runtime, tmp_path), MOVED_HOOK.format("vllm")
    judged = reports(python(), "vllm", env, SOUND, tmp_path, sockets, first)
    assert "vllm.moved is missing" in judged["plain"]["error"]

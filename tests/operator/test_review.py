"""What `validate` and the operator find in a spec that the API server accepts."""

import pytest

from kvseal_operator.kubectl.validation import judge
from tests.operator.space import manifest
from tests.operator.world import World

HUB = {"uri": "hf://meta-llama/Llama-3.3-70B-Instruct"}
TOKEN = {"name": "HF_TOKEN", "value": "hunter2"}


def vllm(*args, **more):
    return {"args": list(args), **more}


def sglang(*args, **more):
    return vllm(*args, type="SGLang", **more)


def gpus(count):
    return {"limits": {"nvidia.com/gpu": count}}


def problems(**spec):
    return "\n".join(judge(manifest(**spec)).problems)


def warnings(**spec):
    verdict = judge(manifest(**spec))
    assert not verdict.problems
    return "\n".join(verdict.warnings)


CANNOT_START = [
    (vllm("--distributed-executor-backend", "ray"), "backend=ray is refused: Ray's workers"),
    (vllm("--prefix-caching-hash-algo=xxhash"), "xxhash is refused: a collision"),
    (vllm(env=[{"name": "VLLM_LOGGING_LEVEL", "value": "debug"}]), "LEVEL=debug is refused"),
    (vllm("--scheduler_c=a.B"), "the engine flag --scheduler-cls is refused"),
    (sglang("--enable-hier"), "the engine flag --enable-hierarchical-cache is refused"),
    (sglang("--decode-context-parallel-size", "2"), "--dcp-size=2 is refused"),
    (sglang("--log-level", "DEBUG"), "logs prompts"),
    (vllm("--enforce-eager", "--dtype auto"), "args[1]: --dtype shares its string"),
    (vllm("--dtype=auto --enforce-eager"), "args[0]: --dtype shares its string"),
    (vllm("--seed=1", "\N{EM DASH}dtype=half"), "args[1]: starts with a typeset dash"),
    (vllm("serve", "a/b"), "args[0]: must be a flag"),
    (vllm("-tp", "8", resources=gpus(1)), "gpu is 1, but the parallelism in spec.engine.args take"),
    (vllm("--tensor-parallel-size=2", "-dp=2", resources=gpus("2")), "takes 4 GPUs"),
    (sglang("--tp", "8", resources=gpus(4)), "takes 8 GPUs"),
    (vllm(volumeMounts=[{"name": "data", "mountPath": "/data"}]), "volumes has no data"),
    (vllm(resources={"claims": [{"name": "gpu"}]}), "resourceClaims has no gpu"),
]


@pytest.mark.parametrize(("engine", "said"), CANNOT_START, ids=[said for _, said in CANNOT_START])
def test_what_cannot_start_is_invalid_and_replaces_no_revision(engine, said):
    assert said in problems(engine=engine)
    world = World()
    before = world.sid.status.revision, world.sid.status.pod_template
    world.edit(engine=engine)
    status = world.after().sid.status
    (stalled,) = (one for one in status.conditions if one.type == "Stalled")
    assert (stalled.reason, said in stalled.message) == ("SettingRefused", True)
    assert (status.revision, status.pod_template) == before


@pytest.mark.parametrize(
    "engine",
    [
        vllm("--enable-hier", "--seed", "-1"),
        vllm("--chat-template", "{{ a }} --- b", '--hf-overrides={"a": "b --c"}'),
        vllm("-tp", "8", resources=gpus(8)),
        vllm("-tp", "2", resources={"limits": {"cpu": 1}}),
        vllm("-tp=2", resources=gpus(1), env=[{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]),
        vllm("-pp=1", env=[{"name": "VLLM_LOGGING_LEVEL", "value": "WARNING"}]),
        sglang("--log-level-http", "debug", "--pp-size=1"),
    ],
)
def test_what_works_on_the_stock_engine_is_valid(engine):
    assert warnings(engine=engine) == ""


@pytest.mark.parametrize(
    "engine",
    [
        vllm("--kv-sharing-fast-prefill"),
        vllm("-dcp", "2"),
    ],
)
def test_what_the_store_cannot_serve_is_refused_only_with_one(engine):
    assert "serve it without a store" in problems(engine=engine)
    assert problems(engine=engine, cache=None) == ""


def test_a_hub_token_in_the_engines_env_is_pointed_to_its_field():
    said = problems(model=HUB, engine={"env": [TOKEN]})
    assert "never gets HF_TOKEN" in said
    assert "spec.model.credentialsSecretName" in said
    assert "hunter2" not in said
    assert problems(model=HUB | {"credentialsSecretName": "hub"}, engine={"env": [TOKEN]}) == ""
    assert problems(engine={"env": [TOKEN]}) == ""


def test_a_public_model_with_a_needless_token_goes_on_serving():
    assert World(engine={"env": [TOKEN]}).sid.status.revision


@pytest.mark.parametrize(
    ("engine", "said"),
    [
        (vllm("--task", "embed"), "vLLM no longer has --task; use --runner"),
        (vllm("--seed=$(SEED)", env=[{"name": "SEED", "value": "1"}]), "$(SEED) is not expanded"),
    ],
)
def test_a_habit_from_a_deployment_is_named_with_its_remedy(engine, said):
    assert said in problems(engine=engine)


def test_a_flag_that_changes_nothing_here_is_pointed_to_its_field():
    assert "spec.model.uri" in warnings(engine=vllm("--revision", "v2"))
    assert "spec.gate.allowedOrigins" in warnings(engine=vllm('--allowed_origins=["*"]'))


def test_an_alias_may_not_be_a_name_that_is_taken():
    adapter = {"name": "legal", "uri": "hf://a/b", "tenants": ["*"]}
    said = problems(model={"aliases": ["chat", "free", "legal"], "adapters": [adapter]})
    assert [line.partition(":")[0][-3:] for line in said.splitlines()] == ["[0]", "[2]"]


def test_a_device_or_a_capability_that_may_not_reach_the_engine_gets_a_warning():
    claims = {"spec": {"resourceClaims": [{"name": "gpu", "resourceClaimName": "mine"}]}}
    assert "the engine gets none" in warnings(podTemplate=claims)
    assert warnings(podTemplate=claims, engine={"resources": {"claims": [{"name": "gpu"}]}}) == ""
    assert "memlock" in warnings(
        engine={"securityContext": {"capabilities": {"add": ["IPC_LOCK"]}}}
    )


def test_a_model_whose_name_suggests_a_refused_kind_gets_a_warning():
    assert "hybrid" in warnings(model={"uri": "hf://moonshotai/Kimi-K3"})
    sparse = {"uri": "hf://deepseek-ai/DeepSeek-V4-Flash"}
    assert "compressed attention" in warnings(model=sparse, engine=sglang())
    assert warnings(model=sparse) == warnings(model={"uri": "hf://Qwen/Qwen3-8B"}) == ""

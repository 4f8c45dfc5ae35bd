"""`import`: from a stock engine's Deployment or command line to a resource."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from devcluster.setup.cache import CHECKOUT
from kvseal_operator.kubectl import main
from kvseal_operator.kubectl.validation import judge
from tests.operator.space import SHARED_STORE, merged

EXAMPLE = (CHECKOUT / "examples" / "migration" / "vllm.yaml").read_text()
RECIPES = yaml.safe_load(Path(__file__).with_name("recipes.yaml").read_text())
CLAIM = {"name": "v", "persistentVolumeClaim": {"claimName": "models"}}


@dataclass
class Imported:
    code: int
    out: str
    said: str

    @property
    def resource(self):
        return yaml.safe_load(self.out)

    @property
    def spec(self):
        return self.resource["spec"]


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*args, file=None):
        if file is not None:
            text = json.dumps(file) if isinstance(file, dict) else file
            Path("file").write_bytes(text if isinstance(text, bytes) else text.encode())
        try:
            code = main(["import", *(args or ["file"])])
        except SystemExit as end:
            code = end.code
        return Imported(code, *capsys.readouterr())

    return run


def deployment(*args, pod=None, **container):
    engine = {"name": "server", "image": "vllm/vllm-openai:v0.35.0", "args": args or ["a/b"]}
    spec = {"containers": [engine | container]} | (pod or {})
    return {"kind": "Deployment", "metadata": {"name": "old"}, "spec": {"template": {"spec": spec}}}


def mounting(path, volume, *args, **more):
    mounts = [{"name": "v", "mountPath": path, **more.pop("mount", {})}]
    return deployment(*args, volumeMounts=mounts, pod={"volumes": [{"name": "v"} | volume]}, **more)


def test_a_deployment_becomes_a_valid_resource_and_nothing_goes_unsaid(run):
    imported = run(file=EXAMPLE)
    assert imported.code == 0
    assert imported.resource["metadata"] == {"name": "vllm-sealed", "namespace": "llm"}
    assert imported.spec == {
        "replicas": 3,
        "model": {
            "uri": "hf://meta-llama/Llama-3.3-70B-Instruct",
            "name": "llama",
            "adapters": [{"name": "legal", "uri": "pvc://adapters/legal", "tenants": ["*"]}],
            "credentialsSecretName": "hub",
        },
        "engine": {
            "type": "vLLM",
            "image": "vllm/vllm-openai:v0.35.0",
            "resources": {"limits": {"nvidia.com/gpu": 2, "memory": "64Gi"}},
            "volumeMounts": [{"name": "templates", "mountPath": "/templates"}],
            "args": [
                "--tensor-parallel-size=2",
                "--max-model-len=32768",
                "--chat-template=/templates/chat.jinja",
            ],
            "env": [{"name": "MAX_LEN", "value": "32768"}],
        },
        "identity": {"apiKeys": {"secretName": "vllm-sealed-tenants"}},
        "podTemplate": {
            "metadata": {"labels": {"app": "vllm"}},
            "spec": {
                "nodeSelector": {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"},
                "volumes": [{"name": "templates", "configMap": {"name": "templates"}}],
            },
        },
        "rollout": {"maxSurge": 0, "maxUnavailable": 1},
    }
    for said in (
        "left out: --enable-log-requests: it would write prompts",
        "left out: --port: clients reach the Service vllm-sealed on port 8000",
        "left out: the API key: each tenant",
        "left out: hostIPC: the node's other pods",
        "left out: readinessProbe: the gate has",
        "left out: the mount /root/.cache/huggingface: ",
        "left out: the mount /dev/shm: ",
        "to do: narrow each adapter's tenants",
    ):
        assert said in imported.said


def test_data_parallel_attention_keeps_its_groups_under_its_new_flag(run):
    imported = run("sglang serve --model-path a/b --tp 8 --dp 8 --enable-dp-attention")
    assert imported.spec["engine"]["args"] == ["--tp=8", "--attn-dp-size=8"]


@pytest.mark.parametrize("recipe", RECIPES, ids=[recipe["name"] for recipe in RECIPES])
def test_a_makers_recipe_is_served_or_the_reason_is_given(run, recipe):
    imported = run(*shlex.split(recipe["command"]))
    assert imported == run(recipe["command"]) == run(file=recipe["command"])
    assert imported.spec["model"]["uri"] == f"hf://{recipe['model']}"
    assert imported.spec["engine"]["resources"]["limits"] == {"nvidia.com/gpu": recipe["gpus"]}
    if "why" in recipe:
        assert recipe["why"] in imported.said
        return
    assert (imported.code, "warning" in imported.said) == (0, False)
    lost = {line.split(": ")[2] for line in imported.said.splitlines() if ": left out: " in line}
    assert lost <= {"--host", "--port", "--node-rank", "--dist-init-addr"}
    if "store" in recipe:
        stored = merged(imported.resource, {"spec": {"cache": {"store": {"url": SHARED_STORE}}}})
        assert bool(judge(stored).problems) != recipe["store"]


def test_any_nodes_command_line_gives_the_whole_replica(run):
    leader = run("vllm serve a/b -tp 8 -pp 2 --nnodes 2 --node-rank 0 --master-addr 10.0.0.1")
    worker = run("vllm serve a/b -tp 8 -pp 2 -n 2 -r 1 --master-addr 10.0.0.1 --headless")
    assert (leader.code, worker.code, leader.spec) == (0, 0, worker.spec)
    assert (leader.spec["engine"]["nodes"], "--master-addr" in leader.out) == (2, False)


@pytest.mark.parametrize(
    "script",
    [
        '$ A=1 /opt/venv/bin/vllm serve a/b --seed 7 --x \'{"k": "$v"}\'',
        'export A=1\r\nvllm serve a/b \\ \r\n  --seed=7 \\\r\n  --x \'{"k": "$v"}\'\r\n',
        '#!/bin/sh\nset -e # it\'s\nM=a/b; J=\'{"k": "$v"}\' F="--seed 7"\n'
        'exec env A=${B:-1} vllm serve "$M" $F --x "${J}" > log 2>&1 &',
        "A=1 python -m vllm.entrypoints.openai.api_server --model a/b --seed 7 "
        '--x "{\\"k\\": \\"\\$v\\"}"',
        "docker run --gpus all -v ~/.cache/vllm:/root/.cache/vllm --name vllm --env=A=1 "
        'vllm/vllm-openai:v0.35.0 --model=a/b --seed 7 --x \'{"k": "$v"}\'',
    ],
    ids=["prompt", "windows", "script", "module", "docker"],
)
def test_a_command_reads_the_same_however_it_was_typed(run, script):
    spec = run(file=script).spec
    assert (spec["model"], spec["engine"]["env"]) == (
        {"uri": "hf://a/b"},
        [{"name": "A", "value": "1"}],
    )
    assert spec["engine"]["args"] == ["--seed=7", '--x={"k": "$v"}']


@pytest.mark.parametrize(
    "saved",
    [
        EXAMPLE.replace("\n", "\r\n").encode("utf-8-sig"),
        EXAMPLE.encode("utf-16"),
        f"kind: Service\n---\n{EXAMPLE}",
        {"kind": "List", "items": [yaml.safe_load(EXAMPLE)]},
    ],
    ids=["notepad", "powershell", "among-others", "json-list"],
)
def test_a_deployment_reads_the_same_however_it_was_saved(run, saved):
    assert run(file=saved) == run(file=EXAMPLE)


def test_what_the_api_server_filled_in_changes_nothing(run):
    pod = {"restartPolicy": "Always", "dnsPolicy": "ClusterFirst", "securityContext": {}}
    stored = deployment(pod=pod, imagePullPolicy="IfNotPresent", resources={})
    pace = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": "25%", "maxUnavailable": "25%"}}
    assert run(file=merged(stored, {"spec": {"strategy": pace}})) == run(file=deployment())


def test_our_own_flags_may_stand_on_either_side_of_a_file(run):
    flags = ["--name", "chat", "--replicas=0", "--image", "mine:0.35.0"]
    imported = run("file", *flags, file=EXAMPLE)
    assert imported == run(*flags, "file")
    assert imported.resource["metadata"]["name"] == "chat"
    assert (imported.spec["replicas"], imported.spec["engine"]["image"]) == (0, "mine:0.35.0")
    assert run("--", "vllm", "serve", "a/b") == run("vllm", "serve", "a/b")


@pytest.mark.parametrize(
    "script",
    [
        "HF_TOKEN=hunter2 vllm serve a/b",
        "vllm serve a/b --hf-token hunter2 --api_key hunter2 other",
        "export K=hunter2 VLLM_API_KEY=hunter2; vllm serve a/b --api-key $K",
        "sglang serve --model-path a/b --api-k=hunter2 --admin-api-key hunter2",
        "AWS_SECRET_ACCESS_KEY=hunter2 vllm serve s3://bucket/model",
    ],
)
def test_a_secret_reaches_neither_the_resource_nor_a_note(run, script):
    imported = run(file=script)
    assert imported.code == 0
    assert "hunter2" not in imported.out + imported.said


def test_a_token_under_another_key_asks_for_a_secret_that_a_download_can_read(run):
    source = {"secretKeyRef": {"name": "hub", "key": "token"}}
    imported = run(file=deployment(env=[{"name": "HF_TOKEN", "valueFrom": source}]))
    assert imported.spec["model"]["credentialsSecretName"] == "old-sealed-download"
    assert "create secret generic old-sealed-download --from-literal=HF_TOKEN=" in imported.said


def test_a_model_on_a_claim_keeps_the_name_that_clients_ask_for(run):
    env = [{"name": "MODEL", "value": "/mnt/llama"}]
    imported = run(file=mounting("/mnt", CLAIM, "$(MODEL)", mount={"subPath": "prod"}, env=env))
    assert imported.spec["model"] == {"uri": "pvc://models/prod/llama", "aliases": ["/mnt/llama"]}
    assert (imported.code, "podTemplate" in imported.spec) == (0, False)


def test_a_file_beside_the_model_stays_where_its_flag_says(run):
    spec = run(file=mounting("/mnt", CLAIM, "/mnt/llama", "--chat-template=/mnt/chat.jinja")).spec
    assert spec["engine"]["volumeMounts"] == [{"name": "v", "mountPath": "/mnt", "readOnly": True}]
    assert spec["podTemplate"]["spec"]["volumes"] == [CLAIM]


def test_roots_cache_is_left_out_with_what_points_to_it(run):
    env = [{"name": "VLLM_CACHE_ROOT", "value": "/root/.cache/vllm"}]
    imported = run(file=mounting("/root/.cache", {"emptyDir": {}}, "a/b", env=env))
    assert imported.spec["engine"].keys() == {"type", "image"}
    assert "left out: VLLM_CACHE_ROOT: the engine does not run as root" in imported.said


def test_names_revision_origins_media_and_tls_go_to_their_fields(run):
    args = "a/b --revision v2 --served-model-name one two --ssl-certfile /tls/tls.crt"
    more = '--ssl-keyfile /tls/tls.key --allowed-origins ["*"] --allowed-media-domains a.com b.com'
    spec = run(
        file=mounting("/tls", {"secret": {"secretName": "tls"}}, *f"{args} {more}".split())
    ).spec
    assert spec["model"] == {"uri": "hf://a/b@v2", "name": "one", "aliases": ["two"]}
    hosts = ["a.com", "b.com"]
    assert spec["gate"] == {"tlsSecretName": "tls", "allowedOrigins": ["*"], "mediaHosts": hosts}
    assert spec["engine"].keys() == {"type", "image"}


@pytest.mark.parametrize(
    "command",
    [
        'vllm serve a/b --enable-lora --lora-modules \'{"name": "x/y", "path": "x/y"}\' z=c/d',
        'sglang serve --model a/b --lora-paths x/y \'{"lora_name": "z", "lora_path": "c/d"}\'',
    ],
)
def test_adapters_are_read_in_each_form(run, command):
    adapters = run(command).spec["model"]["adapters"]
    assert {one["name"]: one["uri"] for one in adapters} == {"x/y": "hf://x/y", "z": "hf://c/d"}


def test_a_share_of_a_core_is_written_as_a_custom_resource_takes_it(run):
    imported = run(file=deployment(resources={"requests": {"cpu": 0.5, "amd.com/gpu": 1}}))
    assert imported.code == 0
    assert imported.spec["engine"]["resources"] == {"requests": {"cpu": "0.5", "amd.com/gpu": 1}}


def test_a_command_leaves_its_machines_gpus_behind_and_is_asked_for_its_files(run):
    imported = run("CUDA_VISIBLE_DEVICES=4,5 vllm serve a/b -tp 2 --chat-template tools.jinja")
    assert "env" not in imported.spec["engine"]
    assert "left out: CUDA_VISIBLE_DEVICES" in imported.said
    assert "to do: mount the file that --chat-template names" in imported.said


def test_what_confines_a_pod_is_kept_and_what_would_free_it_is_named(run):
    own = {"runAsUser": 0, "privileged": True, "capabilities": {"add": ["IPC_LOCK", "SYS_ADMIN"]}}
    found = deployment(securityContext=own, pod={"securityContext": {"fsGroup": 2000}})
    found["spec"]["template"]["spec"]["containers"].append(
        {"name": "proxy", "image": "vllm/vllm-router", "args": ["--port=80"]}
    )
    imported = run(file=found)
    assert imported.spec["podTemplate"] == {"spec": {"securityContext": {"fsGroup": 2000}}}
    assert imported.spec["engine"]["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}}
    for name in ("runAsUser", "privileged", "SYS_ADMIN", "the container proxy"):
        assert f"left out: {name}: " in imported.said


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("vllm serve /models/llama", "/models/llama is on no volume claim"),
        ("vllm serve --enforce-eager a/b", "cannot tell the model"),
        ("vllm serve a/b --max-model-len $LEN", "$LEN has no known value"),
        ("vllm serve a/b --config engine.yaml", "pass its settings as flags"),
        (deployment("a/b", "-tp", "8", resources={"limits": {"amd.com/gpu": 1}}), "takes 8 GPUs"),
        (mounting("/t", {"hostPath": {}}, "a/b", "--chat-template=/t/c"), "names a file under /t"),
    ],
)
def test_what_must_be_mended_by_hand_fails_and_still_prints_the_resource(run, source, said):
    imported = run(file=source)
    assert (imported.code, imported.resource["kind"]) == (1, "SecureInferenceDeployment")
    assert any("cannot serve: " in line and said in line for line in imported.said.splitlines())


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("", "found no Deployment or command"),
        (deployment(image="nginx"), "found no Deployment or command"),
        (deployment(env={"A": "1"}), "containers[0].env: Input should be a valid list"),
        (EXAMPLE.replace("  replicas", "\treplicas"), "file: line 8"),
        ("vllm serve a/b --x 'y", "quote that is never closed"),
        ("vllm serve a/b\n  --seed 7", "a line starts with --seed; end the line before it with"),
        ("vllm serve a/b --api-key <your key> --seed 7", "the placeholder <your key>"),
        ("vllm serve a/b \N{EM DASH}seed 7", "typeset dash"),
        ("vllm serve a/b --x=\N{LEFT DOUBLE QUOTATION MARK}y", "typeset dash or quote"),
        ("vllm serve a/b & vllm serve c/d", "starts 2 engines"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(run, source, said):
    imported = run(file=source)
    assert (imported.code, imported.out, said in imported.said) == (1, "", True), imported.said


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ("--spec-model x/y --spec-method eagle3", ["--spec-method=eagle3"]),
        ("-sc.model x/y -sc.method eagle3", ["-sc.method", "eagle3"]),
        (
            """--speculative-config '{"model": "x/y", "method": "eagle3"}'""",
            ['--speculative-config={"method":"eagle3"}'],
        ),
        ("--spec-model x/y --spec-tokens 3", ["--spec-tokens=3"]),
    ],
)
def test_a_draft_model_moves_to_its_field_and_the_rest_of_speculation_stays(run, flags, kept):
    imported = run(f"vllm serve a/b {flags}")
    assert imported.spec["model"]["draft"] == {"uri": "hf://x/y"}
    assert imported.spec["engine"]["args"] == kept
    assert ("name the method" in imported.said) == ("eagle3" not in flags)

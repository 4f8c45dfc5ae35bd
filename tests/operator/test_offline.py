"""`validate`, `render` and `crds`."""

import io
import json
import sys

import pytest
import yaml

from devcluster.setup.cache import CHECKOUT
from kvseal_operator.kubectl import main
from tests.operator.space import manifest

EXAMPLE = (CHECKOUT / "examples" / "chat.yaml").read_text()
ADAPTER = {"name": "a", "uri": "pvc://models/a"}


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*args, **files):
        for name, content in files.items():
            text = content if isinstance(content, bytes) else json.dumps(content).encode()
            (tmp_path / name).write_bytes(text)
        try:
            code = main(args)
        except SystemExit as end:
            code = end.code
        return code, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    "saved",
    [
        EXAMPLE.replace("\n", "\r\n").encode("utf-8-sig"),
        EXAMPLE.encode("utf-16"),
        f"---\n---\n{EXAMPLE}\n---\nkind: Secret\n...\n".encode(),
        json.dumps({"kind": "List", "items": [yaml.safe_load(EXAMPLE)]}, indent="\t").encode(),
    ],
    ids=["notepad", "powershell", "among-others", "json-list"],
)
def test_a_manifest_reads_the_same_however_it_was_saved(run, saved):
    assert run("render", "file", file=saved) == run("render", "file", file=EXAMPLE.encode())
    assert run("validate", "file", file=saved) == (
        0,
        "file: SecureInferenceDeployment chat: valid\n",
    )


def test_a_name_is_shown_in_any_locale_and_without_control_codes(run, monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert run("validate", "file", file=manifest("café\x1b"))[0] == 1
    terminal.flush()
    assert b" caf\\xe9?: metadata.name: must suit" in terminal.buffer.getvalue()


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("  cache:", "  cahce:", "spec.cahce: unknown field; did you mean cache?"),
        ("secretName", "secret_name", "did you mean secretName?"),
        ("kind: SecureInferenceD", "kind: SecureInferenced", "did you mean SecureInferenceDeploy"),
        ('"1"', "1", "put it in quotes"),
        ("    name: chat\n", "    name: chat\n    name: other\n", "line 12: name is set twice"),
        ("  model:", "\tmodel:", "line 9"),
    ],
)
def test_a_slip_is_named_with_its_remedy(run, old, new, said):
    code, output = run("validate", "file", file=EXAMPLE.replace(old, new).encode())
    assert code == 1
    assert said in output


def test_a_manifest_in_another_encoding_is_refused_with_the_remedy(run):
    code, output = run("validate", "file", file=f"# café\n{EXAMPLE}".encode("cp1252"))
    assert code == 1
    assert "at offset 5; save the file as plain text in UTF-8" in output


def test_a_file_that_expands_without_bound_is_refused_quickly(run):
    lines = ["kind: List", "a0: &a0 [x, x]"]
    lines += [f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]" for n in range(1, 60)]
    assert "repeats too much" in run("validate", "file", file="\n".join(lines).encode())[1]


def test_nothing_to_validate_is_no_success(run):
    assert run("validate", "file", file=b"kind: Secret")[0] == 1
    assert "No such file" in run("validate", "absent")[1]


@pytest.mark.parametrize(
    ("edit", "restarts", "revision", "cold"),
    [
        ({"replicas": 5}, False, False, False),
        ({"cache": {"ttl": "1h", "scrub": "Immediate"}}, False, False, False),
        ({"model": {"weightsSha256": "1" * 64}}, False, False, False),
        ({"cache": {"enabled": False}}, False, False, True),
        ({"engine": {"args": ["--max-num-seqs", "8"]}}, True, False, False),
        ({"engine": {"resources": {"limits": {"memory": "9Gi"}}}}, True, False, False),
        ({"engine": {"args": ["--dtype=half"]}}, True, True, True),
        ({"engine": {"args": ["--tensor-parallel-size=2"]}}, True, True, True),
        ({"engine": {"env": [{"name": "VLLM_ATTENTION_BACKEND", "value": "x"}]}}, True, True, True),
        ({"engine": {"type": "vLLM"}}, False, False, False),
        ({"engine": {"type": "SGLang"}}, True, True, True),
        ({"engine": {"image": "localhost/stand-in:2"}}, True, True, True),
        ({"model": {"adapters": [ADAPTER | {"tenants": ["*"]}]}}, True, True, True),
        ({"identity": {"apiKeys": {"secretName": "others"}}}, True, True, True),
        ({"region": "lon1"}, True, True, True),
        ({"cache": {"store": None}}, True, True, True),
    ],
    ids=json.dumps,
)
def test_render_says_what_an_edit_does(run, edit, restarts, revision, cold):
    output = run("render", "new", "--from=old", "-o=json", old=manifest(), new=manifest(**edit))[1]
    (effect,) = json.loads(output)
    told = (effect["restartsPods"], effect["newRevision"], effect["cacheGoesCold"])
    assert told == (restarts, revision, cold)


@pytest.mark.parametrize(
    ("flag", "harmless_in"),
    [("--max-num-seqs=8", "vLLM"), ("--mem-fraction-static=0.7", "SGLang"), ("--tp-size=2", None)],
)
@pytest.mark.parametrize("engine", ["vLLM", "SGLang"])
def test_a_flag_is_harmless_only_for_its_own_engine(run, engine, flag, harmless_in):
    old, new = (manifest(engine={"type": engine, "args": args}) for args in ([], [flag]))
    (effect,) = json.loads(run("render", "new", "--from=old", "-o=json", old=old, new=new)[1])
    assert (effect["restartsPods"], effect["newRevision"]) == (True, engine != harmless_in)


def test_an_adapter_must_have_tenants_but_the_manifest_that_it_replaces_need_not(run):
    old, new = (manifest(model={"adapters": [a]}) for a in (ADAPTER, ADAPTER | {"tenants": ["b"]}))
    code, said = run("validate", "old", old=old)
    assert code == 1
    assert "spec.model.adapters[0].tenants: required; add the tenants that may use" in said
    assert run("render", "new", "--from=old", new=new) == (0, "chat: no pod restarts\n")


def test_an_sglang_pod_runs_its_launcher_and_tells_the_gate(run):
    rendered = run("render", "file", file=manifest(engine={"type": "SGLang"}))[1]
    _, deployment, *_ = yaml.safe_load_all(rendered)
    engine, gate = deployment["spec"]["template"]["spec"]["containers"]
    assert engine["command"][:3] == ["python3", "-m", "kvseal.engines.sglang"]
    assert " --engine sglang " in " ".join(gate["command"])


def test_render_shows_the_children_and_no_secret(run):
    children = yaml.safe_load_all(run("render", "file", file=manifest())[1])
    assert [child["kind"] for child in children] == ["ConfigMap", "Deployment", *["Service"] * 2]


def test_crds_prints_what_the_chart_installs(run):
    installed = [yaml.safe_load(file.read_text()) for file in (CHECKOUT / "crds").iterdir()]
    printed = list(yaml.safe_load_all(run("crds")[1]))
    assert sorted(printed, key=str) == sorted(installed, key=str)

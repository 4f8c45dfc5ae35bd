"""Dry runs of a real engine. They share one process, since its import is nearly all their cost."""

import json
import subprocess

from devcluster.setup.models import tiny_model
from kvseal.provenance.fetch import NO_TENSORS
from tests.conformance.flavour import SITECUSTOMIZE
from tests.vllm.mounts import mount

EACH = f"""{SITECUSTOMIZE}
import contextlib, json, os, runpy, sys, unittest.mock
module, runs = sys.argv[1], json.loads(sys.argv[2])
for sys.argv[1:], env in runs:
    with contextlib.suppress(SystemExit), unittest.mock.patch.dict(os.environ, env):
        runpy.run_module(module, run_name="__main__")
"""
# To a table, a release that has moved a hook is one that lacks a row's target.
MOVED_HOOK = """
from kvseal.engines.patches import Patch
from kvseal.engines.{0}.patches import SCHEDULER
SCHEDULER.rows.append(Patch("{0}", "moved", "needs it"))
"""
FP8 = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}}
GPTQ = {
    "torch_dtype": "float16",
    "quantization_config": {
        "quant_method": "gptq",
        **{"bits": 4, "group_size": 128, "sym": True, "desc_act": False},
    },
}
MISTRAL_FORMAT = {
    **{"dim": 256, "hidden_dim": 512, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "head_dim": 64},
    **{"norm_eps": 1e-5, "vocab_size": 1000, "max_position_embeddings": 4096},
}
# Its code imports only where there is a GPU.
OWN_CODE = {"architectures": ["Novel"], "auto_map": {"AutoModel": "modeling.Novel"}}
QWEN3_NEXT = {
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "num_hidden_layers": 4,
}


def without_weights(folder, config):
    """The tiny model as `kvseal fetch --no-weights` leaves it, with changes to its config."""
    folder.mkdir()
    for file in tiny_model().glob("*.json"):
        (folder / file.name).write_bytes(file.read_bytes())
    path = folder / "config.json"
    weights = "consolidated" if config is MISTRAL_FORMAT else "model"
    (folder / f"{weights}.safetensors").write_bytes(NO_TENSORS)
    if config is OWN_CODE:
        (folder / "modeling.py").write_text("raise RuntimeError('found no GPU')")
    if config is MISTRAL_FORMAT:
        path.rename(folder / "params.json").write_text(json.dumps(config))
    elif config is None:
        path.unlink()
    else:
        path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return folder


def _run(folder, sockets, number, flags, config, env=None):
    model = without_weights(folder / str(number), config)
    own = [f"--model-dir={model}", f"--report={folder}/{number}.json"]
    own.append(f"--socket={sockets}/{folder.name}-{number}")
    if "KVSEAL_DRAFT" in (env := env or {}):
        own.append(f"--draft={without_weights(folder / f'{number}-draft', config)}")
    return [*own, "--", *flags], env


def reports(python, package, env, cases, folder, sockets, first=""):
    """`cases` gives each its flags, its changes to the config, and perhaps some to the env.

    Returns each one's report. `first` is Python that runs before them.
    """
    runs = [_run(folder, sockets, number, *case) for number, case in enumerate(cases.values())]
    env = mount(folder) | env | {"KVSEAL_STORE_URL": "redis://127.0.0.1:1"}
    (folder / "keyring").unlink()
    command = [python, "-c", first + EACH, f"kvseal.engines.{package}.dry_run", json.dumps(runs)]
    subprocess.run(command, env=env, check=True, timeout=900)
    return {name: json.loads((folder / f"{n}.json").read_text()) for n, name in enumerate(cases)}

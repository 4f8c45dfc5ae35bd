"""The demo's steps with a tiny model in place of the hub's, on any cluster."""

import base64
import io
import json
import tarfile

from devcluster.demo.steps import Steps
from devcluster.setup.models import tiny_model
from tests.support.cluster import QUICK_VLLM, RESTRICTED

BLOCK, BLOCKS = 32, 160
VLLM_ARGS = ["--enforce-eager", "--dtype=float32", "--max-model-len=2048"]
VLLM_ARGS += [f"--block-size={BLOCK}", f"--num-gpu-blocks-override={BLOCKS}"]
# The seed of the tiny model that stands for each of the examples'.
SEEDS = {"hf://HuggingFaceTB/SmolLM2-135M-Instruct": 0, "hf://distilbert/distilgpt2": 1}
SECRET_BYTES = 900_000


class TinySteps(Steps):
    def example(self, file):
        resource = super().example(file)
        spec = resource["spec"]
        spec["model"]["uri"] = f"pvc://models/{SEEDS[spec['model']['uri']]}"
        # On a busy machine, the usual 2 s could turn a hit in the store into a miss.
        spec["cache"]["store"]["url"] += "?timeout=120"
        if spec["engine"].get("type") != "SGLang":
            spec["engine"]["args"] = VLLM_ARGS
            spec["engine"]["env"] += QUICK_VLLM
        return resource

    def apply(self, folder):
        others = [f"--filename={file}" for file in folder.glob("*.yaml") if file.stem != "chat"]
        applied = self.cluster.kubectl("apply", *others) if others else ""
        return applied + self.cluster.apply(self.example(folder / "chat.yaml"))

    def upload_models(self):
        """Fill the claim `models`. Secrets carry the files, since every cluster can mount those."""
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
            for seed in SEEDS.values():
                archive.add(tiny_model(seed), str(seed), filter=_readable)
        packed.seek(0)
        chunks = iter(lambda: base64.b64encode(packed.read(SECRET_BYTES)).decode(), "")
        parts = {f"part-{number:02}": chunk for number, chunk in enumerate(chunks)}
        claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
        objects = [
            *(_named("Secret", name, data={name: chunk}) for name, chunk in parts.items()),
            _named("PersistentVolumeClaim", "models", spec=claim),
            _named("Pod", "upload", spec=self._unpacker(parts)),
        ]
        self.cluster.kubectl("wait", "serviceaccount/default", "--for=create", "--timeout=5m")
        # `apply` would copy each Secret into an annotation, which is too small for it.
        self.cluster.kubectl("create", "--filename=-", stdin="\n".join(map(json.dumps, objects)))
        done = "--for=jsonpath={.status.phase}=Succeeded"
        self.cluster.kubectl("wait", "pod/upload", done, "--timeout=5m")

    def _unpacker(self, parts):
        container = {
            "name": "upload",
            "image": self._image,
            "command": ["sh", "-c", "cat /parts/part-* | tar --extract --directory=/models"],
            "securityContext": RESTRICTED,
            "volumeMounts": [{"name": one, "mountPath": f"/{one}"} for one in ("parts", "models")],
        }
        volumes = [
            {"name": "parts", "projected": {"sources": [{"secret": {"name": n}} for n in parts]}},
            {"name": "models", "persistentVolumeClaim": {"claimName": "models"}},
        ]
        return {"containers": [container], "volumes": volumes, "restartPolicy": "Never"}


def _named(kind, name, **fields):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}


def _readable(member):
    """The engine is another user."""
    return member.replace(mode=0o755 if member.isdir() else 0o644)

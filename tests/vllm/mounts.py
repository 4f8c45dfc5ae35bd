"""A pod's stamps, keyring and policy, and salts that suit them. The engine's Python imports it."""

import time
from dataclasses import replace
from pathlib import Path

from kvseal import Boundary, Keyring
from kvseal.core.pod import Pod
from kvseal.core.policy import Policy
from kvseal.core.salt import Salt

NAME = "tiny"
REVISION = "0123456789abcdef"
# So long that a salt outlasts the test run.
POLICY = Policy(ttl=3600, epoch=86400)
BUCKET = int(time.time() // POLICY.epoch) + 1


def mount(folder, weights="0" * 64, tokenizer="0" * 64):
    """Write a keyring and a policy, and return the env that a pod would have."""
    Keyring.generate().save(folder / "keyring")
    (folder / "policy").write_bytes(POLICY.dumps())
    return {
        "KVSEAL_MODEL": NAME,
        "KVSEAL_WEIGHTS_SHA256": weights,
        "KVSEAL_TOKENIZER_SHA256": tokenizer,
        "KVSEAL_REVISION": REVISION,
        "KVSEAL_REGION": "lon1",
        "KVSEAL_KEYRING": str(folder / "keyring"),
        "KVSEAL_POLICY": str(folder / "policy"),
        "KVSEAL_STORE_PREFIX": "test",
    }


def set_policy(env, **changes):
    """Replace the file in one step, as a kubelet does."""
    policy, path = replace(POLICY, **changes), Path(env["KVSEAL_POLICY"])
    path.with_suffix(".new").write_bytes(policy.dumps())
    path.with_suffix(".new").replace(path)
    return policy


def salt_of(env, tenant, generation=0, bucket=BUCKET, **within):
    pod = Pod.from_env(env)
    boundary = Boundary(tenant=tenant, **within, **vars(pod.provenance))
    return Salt.of(boundary, pod.ring(), generation=generation, bucket=bucket)


def signed(env, tenant, revision=None, **era):
    revision = revision or env["KVSEAL_REVISION"]
    return salt_of(env, tenant, **era).sign(Pod.from_env(env).ring(), revision)

"""What is wrong with a spec that the API server accepts, as far as no engine is needed to tell."""

import re
from collections.abc import Iterator

from kvseal.engines.arguments import is_flag
from kvseal_operator.api.engine import ClaimUse, Engine
from kvseal_operator.api.model import ModelSpec
from kvseal_operator.api.spec import Spec
from kvseal_operator.api.spelling import suggestion

# What a download reads. The engine downloads nothing.
HUB_TOKENS = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
DOWNLOAD_ENV = (*HUB_TOKENS, "HF_ENDPOINT", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
# Flags that the engine takes, and that change nothing here, with the field that does their work.
IDLE_FLAGS = {
    **dict.fromkeys(
        ("--allowed-origins", "--allowed-methods", "--allowed-headers", "--allow-credentials"),
        "the gate answers browsers, so use spec.gate.allowedOrigins",
    ),
    "--revision": "put it after an @ in spec.model.uri",
    "--download-dir": "use spec.model.cacheClaimName",
    "--hf-token": "put it, as HF_TOKEN, in the Secret of spec.model.credentialsSecretName",
}
# A flag and a space, or a flag's plain value and then another flag.
_SEVERAL_WORDS = re.compile(r"\s*(--?[A-Za-z][\w.-]*)(\s|=[^\s{\"']*\s+--[a-z])")
_TYPESET_FLAG = re.compile(r"[\N{EN DASH}\N{EM DASH}]+-?[a-z][\w.-]*(=.*)?")


def refusals(spec: Spec) -> list[str]:
    """Why no pod of this spec could start. The operator stalls for these, and replaces no pod."""
    engine = spec.engine
    env = {entry.name: entry.value or "" for entry in engine.env}
    refused = engine.kind.refusals(engine.args, env, store=spec.cache.store is not None)
    return [
        *(f"spec.engine: {refusal}" for refusal in refused),
        *_malformed_args(engine.args),
        *_unsuited_to_nodes(engine),
        *_too_few_gpus(engine),
        *_undefined_names(spec),
        *_taken_aliases(spec.model),
    ]


def mistakes(spec: Spec) -> list[str]:
    """What fails for most models or versions. The operator lets the measure Job find out."""
    engine, model = spec.engine, spec.model
    found = [
        f"spec.engine.args: {engine.type} no longer has {option.flag}; {advice}"
        for option in engine.kind.options(engine.args)
        if (advice := engine.kind.removed_flags.get(option.flag))
    ]
    found += [
        f"spec.engine.args[{index}]: $({entry.name}) is not expanded here; write its value"
        for index, arg in enumerate(engine.args)
        for entry in engine.env
        if f"$({entry.name})" in arg
    ]
    if model.is_downloaded and not model.credentials_secret_name:
        found += [
            f"spec.engine.env[{index}]: the download never gets {entry.name}; put it in a Secret "
            "under that name, and name the Secret in spec.model.credentialsSecretName"
            for index, entry in enumerate(engine.env)
            if entry.name in DOWNLOAD_ENV
        ]
    return found


def warnings(spec: Spec) -> list[str]:
    """What will probably not do what was meant."""
    engine = spec.engine
    found = [
        f"spec.engine.args: {option.flag} has no effect here; {advice}"
        for option in engine.kind.options(engine.args)
        if (advice := IDLE_FLAGS.get(option.flag))
    ]
    if engine.capabilities:
        found.append(
            "spec.engine.securityContext: Linux gives IPC_LOCK to a user other than root only if "
            "the image's python3 has it as a file capability; else raise the node's memlock limit"
        )
    if spec.pod_template.spec.resource_claims and not _claims(engine):
        found.append(
            "spec.podTemplate.spec.resourceClaims: the engine gets none of these devices; name "
            "them in spec.engine.resources.claims"
        )
    if why := engine.kind.why_unserved(spec.model.uri):
        found.append(f"spec.model.uri: expect a refusal, for by its name this is {why}")
    return found


def _malformed_args(args: list[str]) -> Iterator[str]:
    for index, arg in enumerate(args):
        if several := _SEVERAL_WORDS.match(arg):
            yield (
                f"spec.engine.args[{index}]: {several[1]} shares its string with other words, "
                "which no shell splits here; give each word its own entry"
            )
        elif _TYPESET_FLAG.fullmatch(arg):
            yield f"spec.engine.args[{index}]: starts with a typeset dash; type -- in its place"
        elif index == 0 and not is_flag(arg):
            yield (
                "spec.engine.args[0]: must be a flag; kvseal gives the command, and takes the "
                "model from spec.model.uri"
            )


def _unsuited_to_nodes(engine: Engine) -> Iterator[str]:
    if why := engine.kind.why_not_on(engine.nodes, engine.args):
        yield f"spec.engine.nodes: {why}"


def _too_few_gpus(engine: Engine) -> Iterator[str]:
    limits = (engine.resources and engine.resources.limits) or {}
    needed = engine.kind.gpus(engine.args) // engine.nodes
    each = " on each node" if engine.nodes > 1 else ""
    # With a claim or this variable, the engine may see more GPUs than its limits say.
    if _claims(engine) or any(entry.name == "NVIDIA_VISIBLE_DEVICES" for entry in engine.env):
        return
    for name, count in limits.items():
        if name.endswith("/gpu") and str(count).isdecimal() and 0 < int(count) < needed:
            yield (
                f"spec.engine.resources.limits: {name} is {count}, but the parallelism in "
                f"spec.engine.args takes {needed} GPUs{each}; make them agree"
            )


def _taken_aliases(model: ModelSpec) -> Iterator[str]:
    taken = {model.served_name, *(adapter.name for adapter in model.adapters)}
    for index, alias in enumerate(model.aliases):
        if alias in taken:
            yield f"spec.model.aliases[{index}]: {alias} already names the model or an adapter"


def _claims(engine: Engine) -> list[ClaimUse]:
    return (engine.resources and engine.resources.claims) or []


def _undefined_names(spec: Spec) -> Iterator[str]:
    engine, pod = spec.engine, spec.pod_template.spec
    for field, uses, section, entries in (
        ("volumeMounts", engine.volume_mounts, "volumes", pod.volumes),
        ("resources.claims", _claims(engine), "resourceClaims", pod.resource_claims),
    ):
        defined = [entry.name for entry in entries or ()]
        for index, name in enumerate([use.name for use in uses]):
            if name not in defined:
                yield (
                    f"spec.engine.{field}[{index}].name: spec.podTemplate.spec.{section} has no "
                    f"{name}{suggestion(name, defined)}"
                )

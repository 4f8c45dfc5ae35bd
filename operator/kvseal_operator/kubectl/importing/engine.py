"""A stock engine's flags and env, sorted into the resource's fields."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import PurePosixPath

from kvseal.engines import settings
from kvseal.engines.arguments import Option, is_flag, value_of
from kvseal_operator.api import review
from kvseal_operator.api.model import EVERYONE, SERVED_NAME
from kvseal_operator.api.names import Object
from kvseal_operator.api.refused_fields import VALUE_FROM
from kvseal_operator.kubectl.importing.draft import Draft
from kvseal_operator.kubectl.importing.stock import Stock, Variable
from kvseal_operator.manifests.pod import HTTP_PORT

# Without one of these it would be another service, so they stay, and the resource is invalid.
ESSENTIAL = ("--config", "--nnodes", "--headless", "--is-embedding", "--diffusion-config")
PLACES = (
    *("--node-rank", "-r", "--master-addr", "--master-port", "--headless"),
    *("--dist-init-addr", "--nccl-init-addr"),
)
# What a flag that is left out takes with it.
DEPENDENTS = {"--speculative-algorithm": "--speculative-"}
SPECULATION = "--speculative-config"
CACHE_ENV = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE")
OWN_ENV = re.compile("KVSEAL_.*|PYTHONPATH|HOME|HF_HUB_OFFLINE")
DEVICE_ENV = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
FILE = re.compile(r"\.{0,2}/[^\s]+|[\w./-]+\.(jinja2?|py)")
KEEP_DOWNLOADS = "to keep the model's download, set spec.model.cacheClaimName"
NOT_ROOT = "the engine does not run as root, and has a home of its own"


class Settings:
    """The flags and variables that have not yet been moved or left out."""

    def __init__(self, stock: Stock) -> None:
        self.positional = list(takewhile(lambda word: not is_flag(word), stock.args))
        self.options = stock.kind.options(stock.args)
        self.env = {entry.name: entry for entry in stock.env}

    @property
    def args(self) -> list[str]:
        return [word for option in self.options for word in _tidy(option)]

    def take(self, *flags: str) -> Option | None:
        """Remove these flags. The last is the one that counts."""
        found = [option for option in self.options if option.flag in flags]
        self.options = [option for option in self.options if option.flag not in flags]
        return found[-1] if found else None

    def take_env(self, names: Iterable[str]) -> list[Variable]:
        return [self.env.pop(name) for name in list(names) if name in self.env]

    def take_carriers(self, *values: str) -> None:
        """Remove the variables that only carried these values to the command line."""
        carried = {name: one.value or f"$({name})" for name, one in self.env.items()}
        self.take_env(name for name, value in carried.items() if value in values)

    def take_secret(self, flag: str) -> Option | None:
        self.take_carriers(*(v for one in self.options if one.flag == flag for v in one.values))
        return self.take(flag)


def move_model(draft: Draft, stock: Stock, left: Settings) -> None:
    flag, revision = left.take("--model", "--model-path"), left.take("--revision")
    model = flag.value if flag else next(iter(left.positional), "")
    if not model or len(left.positional) > (0 if flag else 1):
        draft.problems.append("cannot tell the model; give it alone, before the first flag")
    left.take_carriers(model)
    uri = _uri(draft, stock, model)
    draft.put("model.uri", f"{uri}@{revision.value}" if revision and uri[:2] == "hf" else uri)

    # Clients go on asking for what they ask for today, even if that is a path.
    served = left.take("--served-model-name")
    names = list(dict.fromkeys(served.values if served else [model]))
    if served or not uri.startswith("hf://"):
        name = next((one for one in names if re.fullmatch(SERVED_NAME, one)), None)
        draft.put("model.name", name)
        draft.put("model.aliases", [one for one in names if one not in (name, "")])
    if served:
        draft.notes.append("moved: --served-model-name to spec.model")

    left.take("--enable-lora")
    if lora := left.take("--lora-modules", "--lora-paths"):
        adapters = [
            {"name": name, "uri": _uri(draft, stock, path), "tenants": [EVERYONE]}
            for name, path in map(_adapter, lora.values)
        ]
        draft.move(lora.flag, "model.adapters", adapters)
        draft.ask("narrow each adapter's tenants; as on the stock engine, all may now use it")
    _move_draft_model(draft, stock, left)


def _move_draft_model(draft: Draft, stock: Stock, left: Settings) -> None:
    """A model that a flag names, or a key of vLLM's --speculative-config."""
    setting = f"{SPECULATION}.model"
    if flag := left.take("--spec-model", "--speculative-draft-model-path"):
        setting, model = flag.flag, flag.value
    elif "/" in (model := value_of(left.options, setting) or ""):
        left.options = [less for one in left.options if (less := _without_model(one))]
    else:
        return
    uri, revision = _uri(draft, stock, model), left.take("--speculative-draft-model-revision")
    draft.move(setting, "model.draft.uri", f"{uri}@{revision.value}" if revision else uri)
    methods = ("--spec-method", f"{SPECULATION}.method", "--speculative-algorithm")
    if not any(value_of(left.options, one) for one in methods):
        draft.ask("name the method of speculation: the engine cannot tell it by the draft's name")


def _without_model(option: Option) -> Option | None:
    if option.flag != SPECULATION or option.key not in ("", "model"):
        return option
    if option.key or not isinstance(fields := _from_json(option.value), dict):
        return None
    text = json.dumps({key: fields[key] for key in fields if key != "model"}, separators=(",", ":"))
    return Option(SPECULATION, "", (text,), (SPECULATION, text))


def move_credentials(draft: Draft, left: Settings) -> None:
    """The download's settings. They must be the entries of one Secret, under their own names."""
    entries = left.take_env(name for name in left.env if _is_for_downloads(name))
    names = [entry.name for entry in entries] + ["HF_TOKEN"] * bool(left.take_secret("--hf-token"))
    if not names:
        return
    refs = [(entry.value_from or {}).get("secretKeyRef", {}) for entry in entries]
    secret = refs[0].get("name") if refs else None
    if [(ref.get("name"), ref.get("key")) for ref in refs] != [(secret, name) for name in names]:
        secret = f"{draft.name}-download"
        literals = " ".join(f"--from-literal={name}=..." for name in dict.fromkeys(names))
        draft.ask(f"kubectl create secret generic {secret} {literals}")
    draft.move(", ".join(names), "model.credentialsSecretName", secret)


def move_gate(draft: Draft, left: Settings) -> None:
    """What the gate now does in the engine's place: listening, keys, CORS and media."""
    for flag in ("--host", "--port"):
        if left.take(flag):
            draft.leave_out(flag, f"clients reach the Service {draft.name} on port {HTTP_PORT}")
    secret = f"{draft.name}-tenants"
    draft.put("identity.apiKeys.secretName", secret)
    if any([left.take_secret("--api-key"), left.take_env(["VLLM_API_KEY"])]):
        draft.leave_out("the API key", "each tenant has keys of its own, in spec.identity")
    draft.ask(
        f"give each tenant a key: kubectl create secret generic {secret} "
        '--from-literal=TENANT="$(openssl rand -hex 24)"'
    )
    if left.take_secret("--admin-api-key"):
        draft.leave_out("--admin-api-key", settings.SOCKET)

    if origins := left.take("--allowed-origins"):
        draft.move(origins.flag, "gate.allowedOrigins", _from_json(origins.value) or origins.value)
    if hosts := left.take("--allowed-media-domains"):
        draft.move(hosts.flag, "gate.mediaHosts", list(hosts.values))


def move_tls(draft: Draft, stock: Stock, left: Settings) -> None:
    left.take("--ssl-keyfile")
    if certificate := left.take("--ssl-certfile"):
        volume, inside = stock.volume_at(certificate.value) or (None, "")
        if volume and volume.secret and inside == "tls.crt":
            secret = volume.secret.get("secretName")
        else:
            secret = f"{draft.name}-tls"
            draft.ask(f"kubectl create secret tls {secret} --cert=... --key=...")
        draft.move(certificate.flag, "gate.tlsSecretName", secret)
    for flag in ("--ssl-ca-certs", "--ssl-cert-reqs", "--ssl-ciphers"):
        if left.take(flag):
            draft.leave_out(flag, "the gate has its own TLS, and asks for no client's certificate")


def move_nodes(draft: Draft, left: Settings) -> int:
    """Returns how many. Any one node's command line will do."""
    given = value_of(left.options, "--nnodes") or ""
    if not re.fullmatch("[1-9][0-9]{0,3}", given):
        return 1
    left.take("--nnodes")
    for flag in PLACES:
        if left.take(flag):
            draft.leave_out(flag, "the operator gives each pod its rank, and its leader's address")
    if (count := int(given)) > 1:
        draft.move("--nnodes", "engine.nodes", count)
    return count


def leave_out_refused(draft: Draft, stock: Stock, left: Settings) -> None:
    kind = stock.kind
    if left.take("--enable-dp-attention"):
        # Its ranks were those of --tp-size, where a plain --dp-size takes GPUs of its own.
        if groups := left.take("--dp-size"):
            left.options += kind.options([f"--attn-dp-size={groups.value}"])
        draft.notes.append("moved: --enable-dp-attention and --dp-size to --attn-dp-size")

    env = {name: entry.value for name, entry in left.env.items()}
    for refusal in list(kind.refusals(left.args, env)):
        if refusal.name in (*ESSENTIAL, *kind.gpu_flags):
            continue
        flags = [refusal.name]
        if start := DEPENDENTS.get(refusal.name):
            flags += [option.flag for option in left.options if option.flag.startswith(start)]
        if left.take(*flags) or left.take_env(flags):
            advice = "; spec.cache.store does that" if refusal.reason == settings.UNSEALED else ""
            draft.leave_out(", ".join(dict.fromkeys(flags)), refusal.reason + advice)

    for flag, advice in kind.removed_flags.items():
        if left.take(flag):
            draft.leave_out(flag, f"{kind.name} no longer has it; {advice}")
    for flag, advice in review.IDLE_FLAGS.items():
        if left.take(flag):
            draft.leave_out(flag, f"it has no effect here; {advice}")
    for name, why in list(_unwanted_env(left.env.values())):
        del left.env[name]
        draft.leave_out(name, why)


def leave_the_machine(draft: Draft, left: Settings) -> None:
    """A command line may name the GPUs and the files of the machine that it was typed on."""
    for entry in left.take_env(DEVICE_ENV):
        draft.leave_out(entry.name, "a pod sees only its own GPUs, numbered from 0")
    for option in left.options:
        if any(map(FILE.fullmatch, option.values)):
            draft.ask(f"mount the file that {option.flag} names, unless the image holds it")


def env_entries(left: Settings) -> list[Object]:
    return [
        {"name": one.name}
        | ({"valueFrom": one.value_from} if one.value_from else {"value": one.value})
        for one in left.env.values()
    ]


def _unwanted_env(entries: Iterable[Variable]) -> Iterator[tuple[str, str]]:
    for entry in entries:
        sources = (entry.value_from or {}).keys()
        if why := next((why for why, fields in VALUE_FROM.items() if sources & fields), None):
            yield entry.name, why
        elif entry.name in CACHE_ENV:
            yield entry.name, f"the engine downloads nothing; {KEEP_DOWNLOADS}"
        elif OWN_ENV.fullmatch(entry.name):
            yield entry.name, "kvseal sets it"
        elif is_roots(entry.value):
            yield entry.name, NOT_ROOT


def is_roots(path: str) -> bool:
    return PurePosixPath(path).is_relative_to("/root")


def _is_for_downloads(name: str) -> bool:
    return name in review.DOWNLOAD_ENV or name.startswith("AWS_")


def _uri(draft: Draft, stock: Stock, model: str) -> str:
    if "://" in model:
        return model
    if not model.startswith(("/", ".", "~")):
        return f"hf://{model}"
    volume, inside = stock.volume_at(model) or (None, "")
    if volume and volume.persistent_volume_claim:
        return f"pvc://{volume.persistent_volume_claim.get('claimName')}/{inside}".rstrip("/")
    draft.problems.append(f"{model} is on no volume claim; copy it to one, and mend its uri")
    return f"pvc://CLAIM/{PurePosixPath(model).name}"


def _adapter(entry: str) -> tuple[str, str]:
    """Its name and path, from NAME=PATH, a path alone, or either engine's JSON."""
    if isinstance(fields := _from_json(entry), dict):
        fields = {key.removeprefix("lora_"): str(value) for key, value in fields.items()}
        return fields.get("name", ""), fields.get("path", "")
    name, _, path = entry.partition("=")
    return name, path or name


def _from_json(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _tidy(option: Option) -> tuple[str, ...]:
    """A long flag and its one value as one word, which reads better in YAML."""
    first, *rest = option.words
    joinable = len(rest) == 1 and first.startswith("--") and "=" not in first
    return (f"{first}={rest[0]}",) if joinable else option.words

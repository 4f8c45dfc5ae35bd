"""`kvseal gate`."""

import argparse
import ipaddress
import itertools
import json
import math
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import uvloop

from kvseal.core.errors import ConfigError
from kvseal.core.pod import Pod
from kvseal.engines.supported import BY_PACKAGE
from kvseal.gate import origins
from kvseal.gate.identity import Authenticator
from kvseal.gate.identity.api_keys import ApiKeys
from kvseal.gate.identity.header import TrustedHeaders
from kvseal.gate.identity.jwks import KeysAtUrl, KeysInFile
from kvseal.gate.identity.key_file import STRENGTH, resists_guessing
from kvseal.gate.identity.live import LiveIdentity
from kvseal.gate.identity.tokens import ALGORITHMS, USUAL_ALGORITHMS, Tokens
from kvseal.gate.screening import fields
from kvseal.gate.server import serve
from kvseal.gate.settings import Settings

# Each kind of identity, by its leading flag, with the flags that mean nothing without it.
COMPANIONS = {
    "--jwt-issuer": (
        *("--jwt-audience", "--jwks-url", "--jwks-file", "--jwt-algorithm"),
        *("--tenant-claim", "--user-claim", "--agent-claim", "--audience-claim"),
    ),
    "--tenant-header": ("--user-header", "--agent-header", "--gateway-keys"),
}


def arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--engine-socket", type=Path, required=True, metavar="PATH", help="the engine's socket")
    add(
        "--adapter-tenants",
        type=Path,
        metavar="FILE",
        help="who may use each adapter, as JSON, followed without a restart (default: nobody)",
    )
    shared_arguments(parser, identity_required=True)


def shared_arguments(parser: argparse.ArgumentParser, *, identity_required: bool) -> None:
    """The flags that `kvseal serve` has too."""
    add = parser.add_argument
    add("--engine", choices=list(BY_PACKAGE), default="vllm", help="(default: %(default)s)")
    add(
        "--host",
        type=text,
        default="127.0.0.1",
        help="where to listen; :: is every address, of IPv4 too (default: %(default)s)",
    )
    add("--port", type=port, default=8000, help="for clients (default: 8000)")
    add("--admin-port", type=port, help="for probes and metrics (default: the next port)")
    add("--replica-port", type=port, help="for other replicas (default: after the admin port)")
    add(
        "--siblings",
        type=host_and_port,
        action="extend",
        nargs="+",
        default=[],
        metavar="HOST",
        help="a name or address of the replicas, as HOST or HOST:REPLICA_PORT; each conversation "
        "is then served where its cache is (default: serve every request here)",
    )
    add("--tls", type=Path, metavar="DIR", help="serve clients with DIR/tls.crt and DIR/tls.key")
    add(
        "--media-host",
        type=host_name,
        action="extend",
        nargs="+",
        default=[],
        metavar="HOST",
        help="a host that the engine may fetch media from (default: inline media only)",
    )
    add(
        "--model-alias",
        type=text,
        action="extend",
        nargs="+",
        default=[],
        metavar="NAME",
        help="another name by which clients may ask for the model",
    )
    add(
        "--pass-field",
        type=field_name,
        action="extend",
        nargs="+",
        default=[],
        metavar="NAME",
        help="a field of a newer engine that you vouch for, which the gate would refuse",
    )
    add(
        "--allowed-origin",
        type=origin,
        action="extend",
        nargs="+",
        default=[],
        metavar="ORIGIN",
        help="a site whose pages may call from a browser, or * for any (default: none)",
    )
    add(
        "--max-tenant-requests",
        type=count,
        default=Settings.max_tenant_requests,
        metavar="N",
        help="requests in flight for one tenant, unless the policy says (default: %(default)s)",
    )
    add(
        "--resume-grace",
        type=duration,
        default=Settings.resume_grace,
        metavar="SECONDS",
        help="how long a resumable stream waits for its client (default: %(default)s)",
    )
    add(
        "--drain-timeout",
        type=duration,
        default=Settings.drain_timeout,
        metavar="SECONDS",
        help="how long requests may run on after SIGTERM (default: %(default)s)",
    )

    kinds = _identity_arguments(parser, required=identity_required)
    kinds.add_argument(
        "--identity-file",
        type=Path,
        metavar="FILE",
        help="a JSON list of the other identity flags, followed without a restart",
    )


def _identity_arguments(
    parser: argparse.ArgumentParser, *, required: bool
) -> argparse._MutuallyExclusiveGroup:
    group = parser.add_argument_group("identity, one of")
    kinds = group.add_mutually_exclusive_group(required=required)
    add = kinds.add_argument
    add("--api-keys", type=Path, metavar="DIR", help="a key file for each tenant")
    add("--jwt-issuer", type=text, metavar="URL", help="the iss claim of tokens")
    add("--tenant-header", type=header, metavar="H", help="where a gateway names the tenant")

    add = parser.add_argument_group("with --jwt-issuer").add_argument
    add("--jwt-audience", type=text, metavar="AUD", help="whom tokens must be for")
    add("--audience-claim", type=text, metavar="C", help="the claim that says so (default: aud)")
    add("--jwks-url", type=text, metavar="URL", help="the issuer's keys")
    add("--jwks-file", type=Path, metavar="FILE", help="the issuer's keys, instead")
    add(
        "--jwt-algorithm",
        choices=ALGORITHMS,
        action="append",
        metavar="ALG",
        help=f"repeatable (default: {' and '.join(USUAL_ALGORITHMS)})",
    )
    add("--tenant-claim", type=text, metavar="C", help="a name or a JSON Pointer (default: sub)")
    add("--user-claim", type=text, metavar="C", help="(default: sub)")
    add("--agent-claim", type=text, metavar="C", help="(default: none)")

    add = parser.add_argument_group("with --tenant-header").add_argument
    add("--gateway-keys", type=Path, metavar="FILE", help="the gateway's bearer tokens")
    add("--user-header", type=header, metavar="H", help="(default: none)")
    add("--agent-header", type=header, metavar="H", help="(default: none)")
    return kinds


class _FileParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(message)


def _identity_flags(data: bytes) -> argparse.Namespace:
    try:
        flags = json.loads(data)
    except ValueError:
        flags = None
    if not (isinstance(flags, list) and all(isinstance(flag, str) for flag in flags)):
        raise ConfigError('not a JSON list of flags, such as ["--api-keys=/keys"]')
    parser = _FileParser(add_help=False, allow_abbrev=False)
    _identity_arguments(parser, required=True)
    return parser.parse_args(flags, argparse.Namespace(identity_file=None))


def run(args: argparse.Namespace) -> None:
    pod = Pod.from_env()
    settings = settings_of(args, args.engine_socket, admin_host=args.host)
    settings = replace(settings, adapter_tenants=args.adapter_tenants)
    uvloop.run(serve(settings, pod, authenticator_of(args, pod)))


def settings_of(args: argparse.Namespace, engine_socket: Path, *, admin_host: str) -> Settings:
    admin_port = args.admin_port or args.port % 65535 + 1
    replica_port, pod_ip = args.replica_port or admin_port % 65535 + 1, _pod_ip()
    if args.siblings and not pod_ip:
        raise ConfigError(
            "--siblings needs KVSEAL_POD_IP, the address at which they reach this one"
        )
    return Settings(
        engine=args.engine,
        engine_socket=engine_socket,
        host=args.host,
        port=args.port,
        admin_host=admin_host,
        admin_port=admin_port,
        admin_token=_admin_token(),
        replica_port=replica_port,
        pod_ip=pod_ip,
        siblings=tuple((host, own or replica_port) for host, own in args.siblings),
        tls=args.tls,
        media_hosts=frozenset(args.media_host),
        pass_fields=frozenset(args.pass_field),
        model_aliases=tuple(dict.fromkeys(args.model_alias)),
        allowed_origins=frozenset(args.allowed_origin),
        max_tenant_requests=args.max_tenant_requests,
        resume_grace=args.resume_grace,
        drain_timeout=args.drain_timeout,
    )


def authenticator_of(args: argparse.Namespace, pod: Pod) -> Authenticator:
    given = {f"--{name.replace('_', '-')}" for name, value in vars(args).items() if value}
    for leader, companions in COMPANIONS.items():
        if leader not in given and (stray := given.intersection(companions)):
            raise ConfigError(f"{min(stray)} means nothing without {leader}")
    if args.identity_file:
        return LiveIdentity(
            args.identity_file, lambda data: authenticator_of(_identity_flags(data), pod)
        )
    if args.jwt_issuer:
        return _tokens(args)
    if not args.tenant_header:
        return ApiKeys(args.api_keys, pod.ring)
    if not args.gateway_keys:
        raise ConfigError("--tenant-header needs --gateway-keys, or anyone could name a tenant")
    return TrustedHeaders(
        args.gateway_keys, tenant=args.tenant_header, user=args.user_header, agent=args.agent_header
    )


def identity_of(args: argparse.Namespace) -> list[str]:
    """The value of each identity flag."""
    flags = ["--api-keys", "--identity-file", *COMPANIONS, *itertools.chain(*COMPANIONS.values())]
    if not args.audience_claim:  # so that a revision made without the flag keeps its entries
        flags.remove("--audience-claim")
    values = (getattr(args, flag[2:].replace("-", "_")) for flag in flags)
    return [str(value.absolute() if isinstance(value, Path) else value) for value in values]


def _admin_token() -> str | None:
    token = os.environ.get("KVSEAL_ADMIN_TOKEN", "").strip()
    if token and not (token.isascii() and resists_guessing(token)):
        raise ConfigError(f"KVSEAL_ADMIN_TOKEN needs {STRENGTH}; try `openssl rand -hex 24`")
    return token or None


def _pod_ip() -> str | None:
    try:
        return str(ipaddress.ip_address(ip)) if (ip := os.environ.get("KVSEAL_POD_IP")) else None
    except ValueError:
        raise ConfigError("KVSEAL_POD_IP is not an IP address") from None


def _tokens(args: argparse.Namespace) -> Tokens:
    if not args.jwt_audience or bool(args.jwks_url) == bool(args.jwks_file):
        raise ConfigError("--jwt-issuer needs --jwt-audience, and either --jwks-url or --jwks-file")
    algorithms = tuple(dict.fromkeys(args.jwt_algorithm or USUAL_ALGORITHMS))
    return Tokens(
        keys=KeysAtUrl(args.jwks_url, algorithms)
        if args.jwks_url
        else KeysInFile(args.jwks_file, algorithms),
        issuer=args.jwt_issuer,
        audience=args.jwt_audience,
        audience_claim=args.audience_claim or "aud",
        algorithms=algorithms,
        tenant_claim=args.tenant_claim or "sub",
        user_claim=args.user_claim or "sub",
        agent_claim=args.agent_claim,
    )


def text(value: str) -> str:
    if not value.strip():
        raise argparse.ArgumentTypeError("must not be empty")
    return value


def header(value: str) -> str:
    if not re.fullmatch(r"[\w.-]+", value, re.ASCII):
        raise argparse.ArgumentTypeError("must be the name of an HTTP header")
    if value.lower() in ("authorization", "x-api-key"):
        raise argparse.ArgumentTypeError("must not be the header that carries the gateway's key")
    return value


def host_name(value: str) -> str:
    if not re.fullmatch(r"[a-z0-9.-]+(:[0-9]+)?", value.lower()):
        raise argparse.ArgumentTypeError("must be a host such as cdn.example.com, or HOST:PORT")
    return value.lower()


def host_and_port(value: str) -> tuple[str, int | None]:
    found = re.fullmatch(
        r"((?:[\w-]{1,63}\.)*[\w-]{1,63}\.?|\[[0-9a-f:.]+\])(?::(\d+))?", value.lower(), re.ASCII
    )
    if not found:
        raise argparse.ArgumentTypeError(
            "must be like gates.example.com, 10.0.0.7:8002 or [fd00::7]"
        )
    return found[1].strip("[]"), port(found[2]) if found[2] else None


def field_name(value: str) -> str:
    if not re.fullmatch(fields.NAME, value):
        raise argparse.ArgumentTypeError("must be a field such as new_knob, or messages.weight")
    return value


def origin(value: str) -> str:
    """An origin as a browser sends it, from how a person would copy it out of the address bar."""
    value = value.lower().removesuffix("/")
    if value != origins.ANY and not origins.ORIGIN.fullmatch(value):
        raise argparse.ArgumentTypeError("must be like https://app.example.com, with no path, or *")
    usual_port = {"http": ":80", "https": ":443"}.get(value.partition(":")[0], "")
    return value.removesuffix(usual_port)


def port(value: str) -> int:
    if not 0 < int(value) < 2**16:
        raise argparse.ArgumentTypeError("must be from 1 to 65535")
    return int(value)


def count(value: str) -> int:
    if int(value) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(value)


def duration(value: str) -> float:
    if not 0 <= float(value) < math.inf:
        raise argparse.ArgumentTypeError("must be a number of seconds, 0 or more")
    return float(value)

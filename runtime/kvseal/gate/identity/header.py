"""Names in headers, believed only from a gateway that proves itself with its bearer token."""

import logging
from pathlib import Path

from aiohttp import web

from kvseal.core.errors import ConfigError
from kvseal.core.mounted import Mounted
from kvseal.gate import metrics
from kvseal.gate.identity import Identity, key_file
from kvseal.gate.identity.credentials import credentials, name_in, single_header
from kvseal.gate.refusal import unauthenticated

# What a gateway writes when it formats a name that it does not have.
NO_NAME = {"none", "null", "nil", "undefined", "-"}

log = logging.getLogger(__name__)


class TrustedHeaders:
    """An authenticator that reads names from the headers of a request with the gateway's key."""

    def __init__(self, keys: Path, *, tenant: str, user: str | None, agent: str | None) -> None:
        self._digests = Mounted(keys, _gateway_digests)
        self._tenant, self._user, self._agent = tenant, user, agent

    async def refresh(self) -> None:
        """Do nothing: each request looks at the file."""

    def check(self) -> None:
        self._digests()

    async def authenticate(self, request: web.BaseRequest) -> Identity:
        if not (known := self._digests() & set(map(key_file.digest_of, credentials(request)))):
            raise unauthenticated("the API key is not the gateway's; send requests through it")
        if (tenant := _name(request, self._tenant)) is None:
            raise unauthenticated(f"the gateway named no tenant in the {self._tenant} header")
        user, agent = _name(request, self._user), _name(request, self._agent)
        return Identity(
            tenant, user, agent, names_users=self._user is not None, key_digest=min(known)
        )

    async def would_admit(self, identity: Identity) -> bool:
        return identity.key_digest in self._digests()

    async def has_revoked(self, identity: Identity) -> bool:
        """Never: replacing the gateway's key must not end every tenant's requests."""
        return False


def _name(request: web.BaseRequest, header: str | None) -> str | None:
    if header is None:
        return None
    name = name_in(single_header(request, header), f"the {header} header")
    # A proxy may join a client's header to the gateway's own.
    if name and "," in name:
        raise unauthenticated(f"the {header} header has a comma, so it may hold two names")
    return None if name is None or name.lower() in NO_NAME else name


def _gateway_digests(data: bytes) -> frozenset[bytes]:
    file = key_file.parse(data)
    if not file.digests:
        raise ConfigError("; ".join(["it holds no gateway key", *file.problems[:1]]))
    for problem in file.problems[: key_file.MAX_LOGGED_PROBLEMS]:
        log.warning("the gateway's key file: %s", problem)
    metrics.KEY_PROBLEMS.set(len(file.problems))
    return file.digests

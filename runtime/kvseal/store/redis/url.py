"""A Redis URL, parsed strictly. No error quotes it, since it may hold a password."""

import re
import ssl
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import unquote, unquote_to_bytes

from kvseal.core.errors import ConfigError, StoreError

DEFAULT_TIMEOUT = 2.0
MAX_TIMEOUT = 3600
URL = re.compile(
    r"(?:(?:redis|valkey)(?P<tls>s)?(?P<sentinel>\+sentinel)?|(?P<unix>unix))://"
    r"(?:(?P<user>[^:/?#]*)(?::(?P<password>[^/?#]*))?@)?"
    r"(?P<hosts>[^@/?#]*)(?P<path>/[^@?#]*)?(?:\?(?P<query>[^#]*))?",
    re.IGNORECASE,
)
HOST = re.compile(r"(?:\[(?P<v6>[0-9A-Fa-f:.]+)\]|(?P<name>[\w.-]+))(?::(?P<port>[0-9]{1,5}))?")
TLS_OPTIONS = {"ssl_ca_certs", "ssl_certfile", "ssl_keyfile"}
SENTINEL_OPTIONS = {"sentinel_username", "sentinel_password", "sentinel_password_file"}
OPTIONS = {"db", "timeout", "username_file", "password_file", *TLS_OPTIONS, *SENTINEL_OPTIONS}


class Endpoint(NamedTuple):
    """A host and port, or with no port, the path of a Unix socket."""

    host: str
    port: int | None

    def __str__(self) -> str:
        return self.host if self.port is None else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Login:
    """Each part is a value, or a file that is read for every new connection."""

    username: bytes | Path = field(default=b"", repr=False)
    password: bytes | Path = field(default=b"", repr=False)

    def read(self) -> list[bytes]:
        """The arguments of AUTH: none if there is nothing to send."""
        username, password = _read(self.username), _read(self.password)
        if username:
            return [username, password]
        return [password] if password else []


@dataclass(frozen=True)
class Tls:
    ca_certs: str | None
    certfile: str | None
    keyfile: str | None

    def context(self) -> ssl.SSLContext:
        """A context from the files as they are now, so that renewed certificates are picked up."""
        try:
            context = ssl.create_default_context(cafile=self.ca_certs)
            if self.certfile:
                # Without a password, OpenSSL would ask the terminal for an encrypted key's.
                context.load_cert_chain(self.certfile, self.keyfile, password="")
        except OSError as error:
            files = ", ".join(filter(None, (self.ca_certs, self.certfile, self.keyfile)))
            raise StoreError(f"cannot load the TLS files {files}: {error.strerror}") from None
        return context


@dataclass(frozen=True)
class RedisUrl:
    seeds: tuple[Endpoint, ...]
    service: str | None
    db: int
    login: Login
    sentinel_login: Login
    tls: Tls | None
    timeout: float

    @property
    def files(self) -> list[Path]:
        """The credential and TLS files that a connection reads."""
        logins = (*astuple(self.login), *astuple(self.sentinel_login))
        tls = filter(None, astuple(self.tls) if self.tls else ())
        return [*(part for part in logins if isinstance(part, Path)), *map(Path, tls)]

    @classmethod
    def parse(cls, url: str) -> Self:
        if not url.isprintable() or not (parts := URL.fullmatch(url)):
            raise ConfigError(
                "the store URL must begin with redis://, rediss://, redis+sentinel://, "
                "rediss+sentinel://, unix:// or memory://, and its password must be percent-encoded"
            )
        options = _options(parts["query"] or "", bool(parts["tls"]), bool(parts["sentinel"]))
        path, service = parts["path"] or "", None
        if parts["unix"]:
            if parts["hosts"] or not path:
                raise ConfigError("a Unix socket's URL is unix:///PATH")
            seeds, path = [Endpoint(unquote(path), None)], ""
        else:
            port = 26379 if parts["sentinel"] else 6379
            seeds = [_endpoint(host, port) for host in parts["hosts"].split(",")]
        if parts["sentinel"]:
            service, _, path = path.removeprefix("/").partition("/")
            if not service:
                raise ConfigError("a Sentinel URL names its service: redis+sentinel://HOSTS/NAME")
        if path.strip("/") and "db" in options:
            raise ConfigError("the store URL gives its database twice; keep one")
        db = path.strip("/") or options.get("db", "0")
        if not re.fullmatch("[0-9]{1,9}", db):
            raise ConfigError("the store URL's database must be a number")
        tls = Tls(*map(options.get, ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")))
        return cls(
            seeds=tuple(seeds),
            service=service and unquote(service),
            db=int(db),
            login=Login(
                _part(unquote_to_bytes(parts["user"] or ""), options.get("username_file")),
                _part(unquote_to_bytes(parts["password"] or ""), options.get("password_file")),
            ),
            sentinel_login=Login(
                options.get("sentinel_username", "").encode(),
                _part(
                    options.get("sentinel_password", "").encode(),
                    options.get("sentinel_password_file"),
                ),
            ),
            tls=tls if parts["tls"] else None,
            timeout=_timeout(options.get("timeout")),
        )


def _options(query: str, tls: bool, sentinel: bool) -> dict[str, str]:
    options = {}
    for pair in filter(None, query.split("&")):
        name, _, value = pair.partition("=")
        if name not in OPTIONS:
            # Only a plain word is named: anything else may be the tail of a password.
            which = f" {name}" if value and re.fullmatch("[a-z_]{1,32}", name) else ""
            known = ", ".join(sorted(OPTIONS))
            raise ConfigError(f"the store URL has an unknown option{which}; it takes {known}")
        if name in options or not value or "\0" in unquote(value):
            raise ConfigError(f"the store URL's {name} needs exactly one value")
        if name in TLS_OPTIONS and not tls:
            raise ConfigError(f"the store URL has {name} but no TLS; begin it with rediss")
        if name in SENTINEL_OPTIONS and not sentinel:
            raise ConfigError(f"the store URL has {name}, which needs redis+sentinel://")
        options[name] = unquote(value)
    if "ssl_keyfile" in options and "ssl_certfile" not in options:
        raise ConfigError("the store URL has ssl_keyfile, so it needs ssl_certfile too")
    return options


def _endpoint(text: str, default_port: int) -> Endpoint:
    match = HOST.fullmatch(text)
    if not match or not 0 < (port := int(match["port"] or default_port)) < 65536:
        raise ConfigError("the store URL's host must be NAME, NAME:PORT or [IPV6]:PORT")
    return Endpoint(match["v6"] or match["name"], port)


def _timeout(text: str | None) -> float:
    if text is None:
        return DEFAULT_TIMEOUT
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text) or not 0 < float(text) <= MAX_TIMEOUT:
        raise ConfigError(f"the store URL's timeout must be seconds, above 0 and to {MAX_TIMEOUT}")
    return float(text)


def _part(value: bytes, file: str | None) -> bytes | Path:
    if value and file:
        raise ConfigError("the store URL gives a credential both as a value and as a file")
    return Path(file) if file else value


def _read(part: bytes | Path) -> bytes:
    if isinstance(part, bytes):
        return part
    try:
        text = part.read_text("utf-8-sig", "surrogateescape")
    except OSError as error:
        raise StoreError(f"cannot read {part}: {error.strerror}") from None
    # Editors add a last newline.
    return text.rstrip("\n").encode(errors="surrogateescape")

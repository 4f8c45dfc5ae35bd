"""Where an entry lives: everything that determines it, and the store key that follows.

The 1, `generation`, `bucket` and `step` are integers, and `prompt` and `extra` are bytes:

    address = hash(K("entry"), 1, prefix, hex(label), generation, bucket, hex(boundary),
                   model, weights, tokenizer, revision, region, zone, prompt, step, extra)
    key     = kv:escape(prefix):escape(revision):hex(label):generation:hex(address)
    counter = kvhits:escape(prefix):hex(label):floor(Unix time / epoch)

Numbers in a key are decimal. `escape` keeps what PLAIN matches, and writes each other UTF-8 byte as
%XX in upper case. A counter holds a window's hits in decimal, is not authenticated, and expires at
the end of the next window.

An engine chooses its own `extra`. The library wraps the caller's (a string or bytes; by default, no
bytes) so that its forms never meet: encode("buffer", extra) for `put` and `put_many`,
encode("tensor", extra) for `put_tensor`, and encode("block", block_size, extra) for `put_blocks`.
"""

import functools
import re
from dataclasses import dataclass, field
from urllib.parse import quote

from kvseal.core.boundary import Provenance
from kvseal.core.encoding import begun_hash, encode
from kvseal.core.errors import ConfigError
from kvseal.core.keyring import Keyring
from kvseal.core.salt import Salt

# It rises with the envelope's version, so two releases never meet each other's entries.
VERSION = 1
MAX_PREFIX_LENGTH = 256
PLAIN = re.compile(r"[A-Za-z0-9._~-]*")
LABEL = re.compile(r"(?P<label>[0-9a-f]{16})")
ENTRY_KEY = re.compile(
    rf"kv:[^:]+:[^:]+:{LABEL.pattern}:(?P<generation>[0-9]{{1,20}}):[0-9a-f]{{64}}"
)
COUNTER_KEY = re.compile(rf"kvhits:[^:]+:{LABEL.pattern}:[0-9]+")


@dataclass(frozen=True)
class Address:
    salt: Salt
    provenance: Provenance
    prompt: bytes = field(repr=False)
    step: int = 0
    extra: bytes = field(default=b"", repr=False)

    def digest(self, ring: Keyring, prefix: str) -> bytes:
        salt, made = self.salt, self.provenance
        mac = begun_hash(
            ring.identity_key("entry"),
            *(VERSION, prefix),
            *(salt.tenant_label, salt.generation, salt.bucket, salt.boundary_digest),
            *(made.model, made.weights, made.tokenizer, made.revision, made.region, made.zone),
        ).copy()
        mac.update(encode(self.prompt, self.step, self.extra))
        return mac.finalize()


@dataclass(frozen=True)
class Keyspace:
    """The names of one prefix's keys."""

    prefix: str

    def __post_init__(self) -> None:
        if not isinstance(self.prefix, str) or not 0 < len(self.prefix) <= MAX_PREFIX_LENGTH:
            raise ConfigError(f"the prefix must be a string of 1 to {MAX_PREFIX_LENGTH} characters")

    def entries(self, revision: str | None = None) -> str:
        """How the keys of all entries begin, or those of one revision."""
        start = f"kv:{_escape(self.prefix)}:"
        return start if revision is None else f"{start}{_escape(revision)}:"

    def entry(self, address: Address, digest: bytes) -> str:
        start, salt = self.entries(address.provenance.revision), address.salt
        return f"{start}{salt.tenant_label}:{salt.generation}:{digest.hex()}"

    def counters(self) -> str:
        """How the keys of all hit counters begin."""
        return f"kvhits:{_escape(self.prefix)}:"

    def counter(self, tenant_label: str, window: int) -> str:
        return f"{self.counters()}{tenant_label}:{window}"


@functools.lru_cache(maxsize=64)
def _escape(text: str) -> str:
    """Leave no separator, wildcard or Cluster hash tag in a user's text."""
    return text if PLAIN.fullmatch(text) else quote(text, safe="", errors="surrogatepass")

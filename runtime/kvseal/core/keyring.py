"""The secrets behind every label, salt and entry, and their rotation.

The file is a JSON object of at most 1 MiB:

    {
      "version": 1,
      "identity": "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=",
      "current": {
        "id": "00000000000000c1",
        "secret": "ICEiIyQlJicoKSorLC0uLzAxMjM0NTY3ODk6Ozw9Pj8="
      },
      "next": null,
      "previous": []
    }

The identity key and each secret are 32 random bytes in padded standard base64, and an id is 16 hex
digits. `next` (a key or null) and `previous` (a list of keys) may be left out. A reader ignores
other fields. It refuses another version, a field given twice, and an id with two secrets.

The other formats use these keys, where a label is its 8 bytes:

    derive(secret, purpose, ...) = 32 bytes of HKDF-SHA256, with no salt, and with
                                   info = encode("kvseal/1", purpose, ...)
    K(purpose)                   = derive(identity, purpose)
    T(secret, purpose, label)    = derive(secret, purpose, label)
"""

import base64
import json
import os
import re
import secrets
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.hmac import HMAC
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from kvseal.core.encoding import Field, encode, unambiguous
from kvseal.core.errors import ConfigError
from kvseal.core.mounted import Mounted

VERSION = 1
SECRET_BYTES = 32
MAX_FILE_BYTES = 1 << 20
MAX_KEPT_TENANT_KEYS = 4096
KEY_ID = re.compile(r"[0-9a-f]{16}")


def derive(secret: bytes, purpose: str, *context: Field) -> bytes:
    """One key for each purpose, so that no two uses of a secret can be confused."""
    return HKDF(SHA256(), 32, salt=None, info=encode("kvseal/1", purpose, *context)).derive(secret)


@dataclass(frozen=True)
class Key:
    id: str
    secret: bytes = field(repr=False)
    _tenant_macs: dict[tuple[str, bytes], HMAC] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        if not isinstance(self.id, str) or not KEY_ID.fullmatch(self.id):
            raise ConfigError("a key id in the keyring is not 16 hex digits")
        _require_secret(self.secret)

    @classmethod
    def generate(cls) -> Self:
        return cls(secrets.token_hex(8), secrets.token_bytes(SECRET_BYTES))

    def tenant_mac(self, purpose: str, tenant_label: bytes, message: bytes) -> bytes:
        """HMAC-SHA256, under the key that this secret gives one tenant for one purpose."""
        keyed = self._tenant_macs.get((purpose, tenant_label))
        if keyed is None:
            # Whoever writes to the store chooses labels, so their number has no bound.
            if len(self._tenant_macs) >= MAX_KEPT_TENANT_KEYS:
                self._tenant_macs.clear()
            keyed = HMAC(derive(self.secret, purpose, tenant_label), SHA256())
            self._tenant_macs[purpose, tenant_label] = keyed
        mac = keyed.copy()
        mac.update(message)
        return mac.finalize()

    def __reduce__(self) -> tuple[type[Self], tuple[str, bytes]]:
        """OpenSSL's state cannot be copied to another process."""
        return type(self), (self.id, self.secret)


@dataclass(frozen=True)
class Keyring:
    """`current` seals. `next` and `previous` only open, so holders need not rotate in step.

    The identity key names things and outlives a rotation, which is why caches stay warm.
    """

    identity: bytes = field(repr=False)
    current: Key
    next: Key | None = None
    previous: tuple[Key, ...] = ()
    # Plain fields: before Python 3.12, cached_property takes a lock that a fork can leave held.
    keys: dict[str, Key] = field(default_factory=dict, init=False, repr=False, compare=False)
    _identity_keys: dict[str, bytes] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        _require_secret(self.identity)
        for key in filter(None, (self.current, self.next, *self.previous)):
            # An id selects one secret. A clash would turn good entries into rejects.
            if self.keys.setdefault(key.id, key) != key:
                raise ConfigError(f"two secrets in the keyring have the id {key.id}")

    @classmethod
    def generate(cls) -> Self:
        return cls(identity=secrets.token_bytes(SECRET_BYTES), current=Key.generate())

    def staged(self) -> Self:
        """A ring that can already open what the next rotation will seal."""
        return replace(self, next=self.next or Key.generate())

    def rotated(self) -> Self:
        """A ring that seals with a new secret (the staged one, if any) and opens the old ones."""
        return replace(
            self,
            current=self.next or Key.generate(),
            next=None,
            previous=(self.current, *self.previous),
        )

    def retired(self) -> Self:
        """A ring without its previous secrets, for when their entries have expired."""
        return replace(self, previous=())

    def identity_key(self, purpose: str) -> bytes:
        if purpose not in self._identity_keys:
            self._identity_keys[purpose] = derive(self.identity, purpose)
        return self._identity_keys[purpose]

    def dumps(self) -> bytes:
        document = {
            "version": VERSION,
            "identity": base64.b64encode(self.identity).decode(),
            "current": _dump_key(self.current),
            "next": _dump_key(self.next) if self.next else None,
            "previous": [_dump_key(key) for key in self.previous],
        }
        return json.dumps(document, indent=2).encode() + b"\n"

    @classmethod
    def loads(cls, data: bytes) -> Self:
        if len(data) > MAX_FILE_BYTES:
            raise ConfigError(
                f"the keyring is over {MAX_FILE_BYTES >> 20} MiB; is it another file?"
            )
        # No message quotes the cause, which could quote a secret.
        try:
            document = json.loads(data, object_pairs_hook=unambiguous)
            if type(document["version"]) is not int or document["version"] != VERSION:
                raise ConfigError(
                    f"the keyring's version is not the number {VERSION}; "
                    "if a later kvseal wrote it, upgrade this one"
                )
            return cls(
                identity=_load_secret(document["identity"]),
                current=_load_key(document["current"]),
                next=None if document.get("next") is None else _load_key(document["next"]),
                previous=tuple(map(_load_key, document.get("previous") or ())),
            )
        except ConfigError:
            raise
        except json.JSONDecodeError as error:
            flaw = f"it is not JSON at line {error.lineno}, column {error.colno}"
        except KeyError as error:
            flaw = f"it lacks the field {error}"
        except (ValueError, TypeError, RecursionError):
            flaw = "a field is not of its type, or a secret is not base64"
        raise ConfigError(f"the keyring is damaged: {flaw}; restore it or make a new one")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Replace the file in one step. Only its owner can read it."""
        # Through a link, so that everyone who reads the file that it names sees the new ring.
        target = Path(os.path.realpath(path))
        try:
            with tempfile.TemporaryDirectory(prefix=".kvseal-", dir=target.parent) as private:
                with tempfile.NamedTemporaryFile(dir=private, delete=False) as draft:
                    draft.write(self.dumps())
                    draft.flush()
                    os.fsync(draft.fileno())
                Path(draft.name).replace(target)
        except OSError as error:
            raise ConfigError(f"cannot write {path}: {error.strerror}") from None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        return Mounted(Path(path), cls.loads)()


def _dump_key(key: Key) -> dict[str, str]:
    return {"id": key.id, "secret": base64.b64encode(key.secret).decode()}


def _load_key(document: Any) -> Key:
    return Key(document["id"], _load_secret(document["secret"]))


def _load_secret(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def _require_secret(secret: bytes) -> None:
    if not isinstance(secret, bytes) or len(secret) != SECRET_BYTES:
        raise ConfigError(f"a secret in the keyring is not {SECRET_BYTES} bytes long")

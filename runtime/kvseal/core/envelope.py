"""The sealed form of an entry, which is 204 bytes longer than its payload.

    offset  bytes  field
         0      4  magic: "KVS", then the version, u8(1)
         4      8  the id of the secret that sealed it
        12     32  seed: random, and never used twice
        44      8  expiry, u64: the Unix time of sealing, rounded up, plus `epoch`
        52      8  label
        60      8  generation, u64
        68      8  bucket, u64
        76     16  boundary
        92     16  region: hash(K("region"), region)[:16]
       108     16  modelhash: hash(K("modelhash"), weights, tokenizer)[:16]
       124     32  address
       156     32  MAC: HMAC(T(secret, "header", label), the 156 bytes before it)
       188    any  ciphertext, and then its tag of 16 bytes

    entry key        = HMAC(T(secret, "payload", label), seed)
    ciphertext ‖ tag = AES-256-GCM(entry key, nonce = 12 zero bytes, payload,
                                   associated data = the first 188 bytes ‖ the store key)

A writer gives the store key a lifetime of min(ttl, epoch), and a hit sets it to
min(ttl, expiry - now). A reader works out the fields from label to address for what it wants, and
stops at the first of these that holds. It decrypts only in the last step.

    the payload is over the reader's size limit         a miss, too_large
    the value is too short, or its magic differs        kv_reject_mismatch
    the keyring lacks the id                            a miss, unknown_key
    the MAC is wrong, under the label in the header     kv_reject_mismatch
    the region differs                                  kv_reject_region
    the modelhash differs                               kv_reject_modelhash
    now > expiry + 120                                  kv_reject_expired
    any other field differs                             kv_reject_mismatch
    now >= expiry                                       a miss, just_expired
    expiry > now + epoch + 120                          a miss, old_policy
    the tag is wrong                                    kv_reject_mismatch

Both directions work in pieces, so the sealed form of a large entry is never in memory whole.
"""

import enum
import functools
import hmac
import io
import os
import struct
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self, TypeAlias

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from kvseal.core.address import Address
from kvseal.core.encoding import keyed_hash
from kvseal.core.errors import KvsealError
from kvseal.core.keyring import Key, Keyring

MAGIC = b"KVS\x01"
SEED_BYTES = 32
MAC_BYTES = 32
TAG_BYTES = 16
STAMP_BYTES = 16
HEADER = struct.Struct(f">4s8s{SEED_BYTES}sQ8sQQ16s{STAMP_BYTES}s{STAMP_BYTES}s32s")
BODY_START = HEADER.size + MAC_BYTES
OVERHEAD = BODY_START + TAG_BYTES
# Small enough to stay in a core's cache between the cipher and the socket.
PIECE_BYTES = 1 << 18
# Each entry has a key of its own, which encrypts once, so the nonce can be fixed.
NONCE = bytes(12)
GCM = modes.GCM(NONCE)
# A cipher that works in pieces is slow to set up, so what fits in one is done in one call.
ONE_CALL_BYTES = PIECE_BYTES - TAG_BYTES
# Seconds. Twice the minute by which clocks may differ, so that drift alone rejects nothing.
CLOCK_ALLOWANCE = 120

# Gives the next bytes of a value: at most as many as are asked for, and none only at its end.
Read: TypeAlias = Callable[[int], bytes | memoryview]

# Buffers that have only ever held ciphertext.
_idle_pieces: deque[memoryview] = deque(maxlen=16)


class Cause(enum.Enum):
    UNKNOWN_KEY = "unknown_key"
    JUST_EXPIRED = "just_expired"
    TOO_LARGE = "too_large"
    OLD_POLICY = "old_policy"
    REGION = "region"
    MODELHASH = "modelhash"
    MISMATCH = "mismatch"
    EXPIRED = "expired"


class Header(NamedTuple):
    """What an entry says of itself. It holds digests only: a reader of the store learns no name."""

    tenant_label: bytes
    generation: int
    bucket: int
    boundary_digest: bytes
    region: bytes
    modelhash: bytes
    address_digest: bytes

    @classmethod
    def of(cls, address: Address, ring: Keyring, prefix: str) -> Self:
        salt, made = address.salt, address.provenance
        return cls(
            bytes.fromhex(salt.tenant_label),
            salt.generation,
            salt.bucket,
            bytes.fromhex(salt.boundary_digest),
            _stamp(ring.identity_key("region"), made.region),
            _stamp(ring.identity_key("modelhash"), made.weights, made.tokenizer),
            address.digest(ring, prefix),
        )


class Refused(KvsealError):
    """An entry was not opened. `foreign` is its header, if it is authentic but out of place."""

    def __init__(self, cause: Cause, foreign: Header | None = None) -> None:
        super().__init__(cause.value)
        self.cause = cause
        self.foreign = foreign


@dataclass(slots=True, repr=False)
class Sealed:
    """A payload's sealed form, made as it is iterated. Each piece is overwritten by the next."""

    payload: memoryview
    header: Header
    store_key: str
    key: Key
    expiry: int

    def __len__(self) -> int:
        return self.payload.nbytes + OVERHEAD

    def __iter__(self) -> Iterator[bytes | memoryview]:
        # Each pass has its own seed: the payload may have changed before a retry.
        seed, label = os.urandom(SEED_BYTES), self.header.tenant_label
        packed = HEADER.pack(MAGIC, bytes.fromhex(self.key.id), seed, self.expiry, *self.header)
        signed = packed + self.key.tenant_mac("header", label, packed)
        entry_key = self.key.tenant_mac("payload", label, seed)
        payload, bound = _flat(self.payload), signed + self.store_key.encode()
        yield signed
        try:
            piece = _idle_pieces.pop()
        except IndexError:
            piece = memoryview(bytearray(PIECE_BYTES))
        if len(payload) <= ONE_CALL_BYTES:
            body = piece[: len(payload) + TAG_BYTES]
            AESGCM(entry_key).encrypt_into(NONCE, payload, bound, body)
            yield body
        else:
            encryptor = _cipher(entry_key).encryptor()
            encryptor.authenticate_additional_data(bound)
            for start in range(0, len(payload), PIECE_BYTES):
                yield piece[: encryptor.update_into(payload[start : start + PIECE_BYTES], piece)]
            encryptor.finalize()
            yield encryptor.tag
        _idle_pieces.append(piece)

    def __bytes__(self) -> bytes:
        whole = io.BytesIO()
        whole.writelines(self)
        return whole.getvalue()


@dataclass(slots=True)
class Envelope:
    """An entry whose header has proved authentic, current and the one that was asked for."""

    expiry: int
    payload_size: int
    _signed: bytes = field(repr=False)
    _entry_key: bytes = field(repr=False)
    _read: Read = field(repr=False)

    @classmethod
    def verify(cls, size: int, read: Read, expected: Header, ring: Keyring, now: float) -> Self:
        """It reads the header alone, so a forged one costs no memory and meets no cipher."""
        if size < OVERHEAD:
            raise Refused(Cause.MISMATCH)
        signed = bytes(_exactly(read, BODY_START))
        packed, mac = signed[: HEADER.size], signed[HEADER.size :]
        magic, key_id, seed, expiry, *fields = HEADER.unpack(packed)
        if magic != MAGIC:
            raise Refused(Cause.MISMATCH)
        key = ring.keys.get(key_id.hex())
        if key is None:
            raise Refused(Cause.UNKNOWN_KEY)
        unverified = Header._make(fields)
        if not hmac.compare_digest(mac, key.tenant_mac("header", unverified.tenant_label, packed)):
            raise Refused(Cause.MISMATCH)
        _require(unverified, expected, overdue=now - expiry)
        entry_key = key.tenant_mac("payload", expected.tenant_label, seed)
        return cls(expiry, size - OVERHEAD, signed, entry_key, read)

    def decrypt(self, store_key: str, allocate: Callable[[int], memoryview]) -> memoryview:
        """The payload. It is staged in a new buffer, which nobody sees unless the tag is right."""
        unverified, bound = allocate(self.payload_size), self._signed + store_key.encode()
        try:
            if self.payload_size <= ONE_CALL_BYTES:
                body = _exactly(self._read, self.payload_size + TAG_BYTES)
                AESGCM(self._entry_key).decrypt_into(NONCE, body, bound, unverified)
            else:
                self._decrypt_in_pieces(bound, unverified)
        except InvalidTag:
            raise Refused(Cause.MISMATCH) from None
        return unverified

    def _decrypt_in_pieces(self, bound: bytes, unverified: memoryview) -> None:
        decryptor, filled = _cipher(self._entry_key).decryptor(), 0
        decryptor.authenticate_additional_data(bound)
        while filled < self.payload_size:
            if not (piece := self._read(self.payload_size - filled)):
                raise Refused(Cause.MISMATCH)
            filled += decryptor.update_into(piece, unverified[filled:])
        decryptor.finalize_with_tag(bytes(_exactly(self._read, TAG_BYTES)))


def _require(found: Header, expected: Header, overdue: float) -> None:
    foreign = found if found != expected else None
    if found.region != expected.region:
        raise Refused(Cause.REGION, foreign)
    if found.modelhash != expected.modelhash:
        raise Refused(Cause.MODELHASH, foreign)
    # Ahead of the other fields: an old entry that is played back differs in its bucket too.
    if overdue > CLOCK_ALLOWANCE:
        raise Refused(Cause.EXPIRED, foreign)
    if foreign:
        raise Refused(Cause.MISMATCH, foreign)
    if overdue >= 0:
        raise Refused(Cause.JUST_EXPIRED)


def _cipher(entry_key: bytes) -> Cipher[modes.GCM]:
    return Cipher(algorithms.AES(entry_key), GCM)


def _flat(view: memoryview) -> memoryview:
    """The same bytes in C order. They are copied only if they do not already lie that way."""
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())


def _exactly(read: Read, size: int) -> bytes | bytearray | memoryview:
    """The next read may overwrite it."""
    if len(first := read(size)) == size:
        return first
    data = bytearray(first)
    while len(data) < size:
        if not (piece := read(size - len(data))):
            raise Refused(Cause.MISMATCH)
        data += piece
    return data


@functools.lru_cache(maxsize=64)
def _stamp(key: bytes, *fields: str) -> bytes:
    return keyed_hash(key, *fields)[:STAMP_BYTES]

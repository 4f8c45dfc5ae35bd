"""Mutual TLS between replicas, with no certificate to issue or renew.

Every holder of the keyring derives the same authority from it. Each replica has that sign a key of
its own for its address, and trusts nothing else. A new identity key is a new authority,
since the authority's Ed25519 private key is K("replica-tls").
"""

import asyncio
import ipaddress
import os
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import NameOID

from kvseal.core.keyring import Keyring

AUTHORITY = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "kvseal replicas")])
REPLICA = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "kvseal replica")])
# The keyring says how long a certificate holds, so no clock needs to.
VALID = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)


@dataclass(frozen=True)
class _Contexts:
    identity: bytes = field(repr=False)
    server: ssl.SSLContext
    client: ssl.SSLContext


class ReplicaTls:
    def __init__(self, ring: Callable[[], Keyring], address: str | None) -> None:
        """With no address, a gate can ask other replicas, and none can ask it."""
        self._ring, self._address = ring, address
        self._made: _Contexts | None = None

    def server(self) -> ssl.SSLContext:
        return self._present().server

    def client(self) -> ssl.SSLContext:
        return self._present().client

    def admitted(self, transport: asyncio.BaseTransport | None) -> bool:
        """Whether a connection to us was let in under the present keyring, and not an older one."""
        return transport is not None and transport.get_extra_info("sslcontext") is self.server()

    def _present(self) -> _Contexts:
        ring = self._ring()
        if self._made is None or self._made.identity != ring.identity:
            authority, own = _credentials(ring, self._address)
            sides = ssl.PROTOCOL_TLS_SERVER, ssl.PROTOCOL_TLS_CLIENT
            self._made = _Contexts(ring.identity, *(_context(s, authority, own) for s in sides))
        return self._made


def _credentials(ring: Keyring, address: str | None) -> tuple[bytes, bytes]:
    """The authority's certificate in DER, and this replica's key and certificate in PEM."""
    signer = Ed25519PrivateKey.from_private_bytes(ring.identity_key("replica-tls"))
    authority = _certificate(AUTHORITY, signer, ca=True)
    own = _certificate(REPLICA, key := Ed25519PrivateKey.generate(), ca=False)
    if address:
        names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(address))])
        own = own.add_extension(names, critical=False)
    private = key.private_bytes(
        Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return (
        authority.sign(signer, None).public_bytes(Encoding.DER),
        private + own.sign(signer, None).public_bytes(Encoding.PEM),
    )


def _certificate(
    subject: x509.Name, key: Ed25519PrivateKey, *, ca: bool
) -> x509.CertificateBuilder:
    builder = x509.CertificateBuilder(
        AUTHORITY, subject, key.public_key(), x509.random_serial_number()
    )
    builder = builder.not_valid_before(VALID[0]).not_valid_after(VALID[1])
    return builder.add_extension(x509.BasicConstraints(ca, 0 if ca else None), critical=True)


def _context(side: ssl._SSLMethod, authority: bytes, own: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(side)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=authority)
    # `ssl` takes a key only from a path, and this one must reach no disk.
    with os.fdopen(os.memfd_create("replica-tls"), "wb", buffering=0) as file:
        file.write(own)
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context

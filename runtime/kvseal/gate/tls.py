"""A certificate and its key, laid out like a `kubernetes.io/tls` Secret, as they are renewed."""

import logging
import ssl
from pathlib import Path

from kvseal.core.errors import ConfigError

log = logging.getLogger(__name__)


class Tls:
    def __init__(self, folder: Path) -> None:
        self._certificate, self._key = folder / "tls.crt", folder / "tls.key"
        self._contents: tuple[bytes, bytes] | None = None
        self._fault: str | None = None
        self._load()

    def context(self) -> ssl.SSLContext:
        return self._newest

    async def refresh(self) -> None:
        """Load the pair again. One that fails may be half written, so the last stays in use."""
        try:
            self._load()
            self._fault = None
        except ConfigError as error:
            if str(error) != self._fault:
                log.warning("%s; keeping the last certificate", error)
            self._fault = str(error)

    def _load(self) -> None:
        try:
            contents = self._certificate.read_bytes(), self._key.read_bytes()
        except OSError as error:
            raise ConfigError(f"cannot read {error.filename}: {error.strerror}") from None
        if contents == self._contents:
            return
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(self._certificate, self._key, password="")
        except OSError:
            raise ConfigError(
                f"{self._certificate} and {self._key} are not a certificate and its "
                "unencrypted key, in PEM"
            ) from None
        self._newest, self._contents = context, contents
        log.info("loaded the TLS certificate")

"""The folder in which `kvseal serve` keeps what a cluster would: keys, policy and downloads."""

import hashlib
import json
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from kvseal.core.keyring import Keyring
from kvseal.core.policy import Policy
from kvseal.gate.identity.issuing import new_key
from kvseal.provenance.fetch import fetch
from kvseal.provenance.source import Source

# Two, so that isolation can be tried at once.
FIRST_TENANTS = ("tenant-a", "tenant-b")
ID_DIGITS = 16

log = logging.getLogger(__name__)


def usual_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "kvseal"


@dataclass(frozen=True)
class State:
    folder: Path

    @property
    def keyring(self) -> Path:
        return self.folder / "keyring.json"

    @property
    def policy(self) -> Path:
        return self.folder / "policy.json"

    @property
    def api_keys(self) -> Path:
        return self.folder / "api-keys"

    def prepare(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self.keyring.exists():
            Keyring.generate().save(self.keyring)
            log.info("made a keyring in %s", self.keyring)
        if not self.policy.exists():
            self.policy.write_bytes(Policy().dumps() + b"\n")

    def download(self, source: Source) -> Path:
        """The model's folder. It is fetched only once, so a branch that moves changes nothing."""
        kept = self.folder / "models" / quote(str(source), safe="")
        if not kept.is_dir():
            log.info("downloading %s", source)
            draft = kept.with_name(f".{kept.name}")
            draft.mkdir(parents=True, exist_ok=True)
            fetch(source, draft)
            draft.rename(kept)
        return kept

    def revision(self, model: str, inputs: object) -> str:
        """The revision: the last run's while the inputs are the same, and otherwise a new one.

        So a restart finds its entries in the store, and a rollback starts cold.
        """
        file, digest = self.folder / "revisions" / _digest(model), _digest(inputs)
        last = file.read_text(errors="replace") if file.exists() else ""
        if not last.startswith(digest):
            file.parent.mkdir(exist_ok=True)
            file.write_text(last := f"{digest} {_digest(last)}\n")
        return _digest(last)


def make_first_keys(folder: Path) -> None:
    """Write a key file for each of the first tenants. No key is printed, as output is logged."""
    if not folder.exists():
        folder.mkdir(mode=0o700, parents=True)
        for tenant in FIRST_TENANTS:
            (folder / tenant).touch(mode=0o600)
            (folder / tenant).write_text(f"{new_key()}\n")
        log.info("made API keys for two tenants in %s", folder)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:ID_DIGITS]

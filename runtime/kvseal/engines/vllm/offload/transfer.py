"""What the scheduler asks of each worker."""

from dataclasses import dataclass, field, replace

from kvseal.core.boundary import Provenance
from kvseal.core.salt import Salt
from kvseal.state.plan import Lease
from kvseal.store.entries import Address


@dataclass(frozen=True)
class Transfer:
    """A run of one request's blocks, each with the fingerprint of the prompt up to its end."""

    request_id: str = field(repr=False)
    salt: Salt = field(repr=False)
    lease: Lease
    prompts: list[bytes] = field(repr=False)
    blocks: list[int]

    def addresses(self, provenance: Provenance, layout: bytes) -> list[Address]:
        return [Address(self.salt, provenance, prompt, extra=layout) for prompt in self.prompts]

    def batches(self, size: int) -> list["Transfer"]:
        runs = [slice(at, at + size) for at in range(0, len(self.blocks), size)]
        return [replace(self, prompts=self.prompts[run], blocks=self.blocks[run]) for run in runs]

"""The scheduler's half: decides which blocks to load and which to save. It never waits."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from kvseal.core.encoding import keyed_hash
from kvseal.core.pod import Pod
from kvseal.core.prompt import chain
from kvseal.core.salt import Salt
from kvseal.engines.vllm.offload.transfer import Transfer
from kvseal.state.plan import Lease
from kvseal.store import metrics
from kvseal.store.entries import Address, Entries
from kvseal.transfer.budget import Budget

log = logging.getLogger(__name__)

LOOKUP_SECONDS = 1.0
# After a lookup runs out of time, requests do without the store for this long.
REST_SECONDS = 5.0


@dataclass
class _Prompt:
    salt: Salt
    deadline: float
    lookup: Future[tuple[list[bytes], int]] | None
    fingerprints: list[bytes] = field(default_factory=list)
    stored: int = 0  # leading blocks that are in the store, or on their way there
    load_from: int | None = None


class Planner:
    def __init__(
        self,
        entries: Entries,
        pod: Pod,
        block_size: int,
        layouts: Sequence[bytes],
        budget: Budget,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._entries = entries
        self._pod = pod
        self._block_size = block_size
        self._layouts = layouts
        self._budget = budget
        self._clock = clock
        self._prompts: dict[str, _Prompt] = {}
        self._resting_until = clock()
        self._threads = ThreadPoolExecutor(2, "kvseal-lookup")

    def begin(
        self, request_id: str, salt: Salt, token_ids: Sequence[int], adapter: str | None = None
    ) -> None:
        """Start asking the store. A request that never begins is never loaded or saved."""
        now = self._clock()
        if len(token_ids) >= self._block_size and now >= self._resting_until:
            lookup = self._threads.submit(self._look_up, salt, token_ids, adapter)
            self._prompts[request_id] = _Prompt(salt, now + LOOKUP_SECONDS, lookup)

    def loadable(self, request_id: str, cached: int, total: int) -> int | None:
        """How many tokens the store can add to the `cached` ones, or None to be asked again."""
        prompt = self._prompts.get(request_id)
        if prompt is None or prompt.load_from is not None:  # one try, or a failure would loop
            return 0
        if prompt.lookup is not None:
            if not prompt.lookup.done() and self._clock() < prompt.deadline:
                return None
            if not prompt.lookup.done() or prompt.lookup.exception():
                self._rest(request_id)
                return 0
            prompt.fingerprints, prompt.stored = prompt.lookup.result()
            prompt.lookup = None
        # The last token is always computed, as on a hit in the engine, so the outputs are equal.
        blocks = min(prompt.stored, (total - 1) // self._block_size)
        return max(blocks * self._block_size - cached, 0)

    def load(
        self, request_id: str, lease: Lease, blocks: Sequence[int], cached: int, tokens: int
    ) -> Transfer:
        """The transfer for an answer of `loadable`, now that the request holds `blocks`."""
        prompt = self._prompts[request_id]
        prompt.load_from = cached // self._block_size
        run = slice(prompt.load_from, (cached + tokens) // self._block_size)
        return Transfer(request_id, prompt.salt, lease, prompt.fingerprints[run], list(blocks[run]))

    def load_failed(self, request_id: str) -> None:
        """What is recomputed is saved again, which replaces a damaged entry."""
        if (prompt := self._prompts.get(request_id)) and prompt.load_from is not None:
            prompt.stored = prompt.load_from

    def has_unsaved(self, request_id: str, computed: int) -> bool:
        prompt = self._prompts.get(request_id)
        return prompt is not None and prompt.stored < self._whole(prompt, computed)

    def save(
        self, request_id: str, lease: Lease, computed: int, blocks: Sequence[int]
    ) -> Transfer | None:
        """The prompt's blocks that the store lacks, of those that are whole after this step.

        That includes hits in the engine: a chat's next turn holds the last one's answer.
        """
        prompt = self._prompts[request_id]
        wanted = self._whole(prompt, computed) - prompt.stored
        run = slice(prompt.stored, prompt.stored + self._budget.take(wanted))
        prompt.stored = run.stop
        if run.stop - run.start < wanted:
            # Nothing after a gap could be loaded, so the rest of the prompt goes too.
            for _ in range((len(prompt.fingerprints) - run.stop) * len(self._layouts)):
                metrics.tenant(prompt.salt.tenant_label).drop("write_rate")
            prompt.stored = len(prompt.fingerprints)
        if run.start == run.stop:
            return None
        return Transfer(request_id, prompt.salt, lease, prompt.fingerprints[run], list(blocks[run]))

    def end(self, request_id: str) -> None:
        if (prompt := self._prompts.pop(request_id, None)) and prompt.lookup:
            prompt.lookup.cancel()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _whole(self, prompt: _Prompt, computed: int) -> int:
        return min(computed // self._block_size, len(prompt.fingerprints))

    def _look_up(
        self, salt: Salt, token_ids: Sequence[int], adapter: str | None
    ) -> tuple[list[bytes], int]:
        ring = self._pod.ring()
        fingerprints = chain(ring, token_ids, self._block_size)
        if adapter:
            key = ring.identity_key("adapted-prompt")
            fingerprints = [keyed_hash(key, adapter, one) for one in fingerprints]
        addresses = [
            Address(salt, self._pod.provenance, fingerprint, extra=layout)
            for fingerprint in fingerprints
            for layout in self._layouts
        ]
        # A block is there only if every rank's share of it is.
        return fingerprints, self._entries.count_present(addresses) // len(self._layouts)

    def _rest(self, request_id: str) -> None:
        self.end(request_id)
        if self._clock() >= self._resting_until:
            log.warning("got no answer from the store, and skips it for %g s", REST_SECONDS)
            self._resting_until = self._clock() + REST_SECONDS

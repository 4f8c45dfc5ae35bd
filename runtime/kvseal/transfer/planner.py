"""The scheduler's half of a transfer: it decides which blocks to load and save, and never waits."""

import functools
import logging
import math
import time
from collections.abc import Callable, Container, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from kvseal.core.encoding import keyed_hash
from kvseal.core.keyring import Keyring
from kvseal.core.pod import Pod
from kvseal.core.prompt import chain
from kvseal.core.salt import Salt
from kvseal.state.pools import PoolKind
from kvseal.state.supervisor import Supervisor
from kvseal.state.tickets import Ticket
from kvseal.store.entries import Entries
from kvseal.transfer.budget import Budget
from kvseal.transfer.plan import Transfer
from kvseal.transfer.store import BlockFormat, BlockStore, count_dropped
from kvseal.transfer.stored import StoredBlocks, longest_hit

log = logging.getLogger(__name__)

LOOKUP_SECONDS = 1.0
# After a lookup runs out of time, requests do without the store for this long.
REST_SECONDS = 5.0
# A request's block ids, by column, for each pool.
Tables = Sequence[Sequence[int]]


@dataclass
class _Prompt:
    ticket: Ticket
    deadline: float
    lookup: Future[list[StoredBlocks]] | None
    pools: list[StoredBlocks] = field(default_factory=list)
    next_save: float = math.inf  # in tokens computed
    loading: list[range] | None = None
    returns: int = 0


class Planner:
    """`formats` has, for each rank, one for each pool, or None where it has none of the layers.

    Ranks with the same format hold the same bytes, and so share an entry. With a draft head, a
    block's bytes also depend on the `lookahead` tokens that follow it.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        entries: Entries,
        pod: Pod,
        formats: Sequence[Sequence[BlockFormat | None]],
        budget: Budget,
        clock: Callable[[], float] = time.monotonic,
        *,
        lookahead: int = 0,
    ) -> None:
        self._supervisor, self._entries, self._pod = supervisor, entries, pod
        self._stores = [
            [BlockStore(entries, pod.provenance, form) for form in dict.fromkeys(ranks) if form]
            for ranks in zip(*formats, strict=True)
        ]
        self._grain = math.lcm(*(pool.block_size for pool in supervisor.pools))
        self._lookahead = lookahead
        self._budget = budget
        supervisor.followers.append(budget.conversations.follow)
        self._clock = clock
        self._prompts: dict[str, _Prompt] = {}
        self._resting_until = clock()
        self._threads = ThreadPoolExecutor(2, "kvseal-lookup")

    def begin(self, ticket: Ticket, token_ids: Sequence[int], adapter: str | None = None) -> None:
        """Start asking the store. A request that never begins is never loaded or saved.

        The token ids and the adapter's hash must be all that determines its state.
        """
        now, owner = self._clock(), ticket.owner
        if owner.bar or owner.is_reserved or len(token_ids) < self._grain:
            return
        if now >= self._resting_until:
            lookup = self._threads.submit(self._look_up, owner.holder.salt, token_ids, adapter)
            self._prompts[ticket.request_id] = _Prompt(ticket, now + LOOKUP_SECONDS, lookup)

    def loadable(self, request_id: str, cached: int, total: int) -> int | None:
        """How many tokens the store can add to the `cached` ones, or None to be asked again."""
        prompt = self._prompts.get(request_id)
        if prompt is None or prompt.loading is not None:  # one try, or a failure would loop
            return 0
        # The last token is always computed, as on a hit in the engine, so the outputs are equal.
        most = (total - 1) // self._grain * self._grain
        if cached >= most:
            return 0
        if not self._has_answer(prompt):
            return None if request_id in self._prompts else 0
        return longest_hit(prompt.pools, cached, most) - cached

    def load(self, request_id: str, tables: Tables, cached: int, tokens: int) -> list[Transfer]:
        """The transfers for an answer of `loadable`, now that the request has its blocks."""
        prompt = self._prompts[request_id]
        prompt.loading = [pool.needed(cached, cached + tokens) for pool in prompt.pools]
        return [self._transfer(prompt, at, run, tables) for at, run in enumerate(prompt.loading)]

    def load_failed(self, request_id: str) -> None:
        """Have what is recomputed saved again, which replaces a damaged entry."""
        if (prompt := self._prompts.get(request_id)) and prompt.loading:
            for pool, run in zip(prompt.pools, prompt.loading, strict=True):
                pool.present[run.start :] = [False] * (len(pool.present) - run.start)
                # A request that was pre-empted has offered them once already.
                pool.offered = min(pool.offered, run.start)
            prompt.next_save = 0

    def has_unsaved(self, request_id: str, computed: int) -> bool:
        prompt = self._prompts.get(request_id)
        if prompt is None or not self._has_answer(prompt):
            return False
        return computed >= prompt.next_save and not prompt.ticket.owner.bar

    def save(
        self, request_id: str, tables: Tables, computed: int, checkpoints: Container[int] = ()
    ) -> list[Transfer]:
        """The prompt's blocks that the store lacks, of those that are whole after this step.

        That includes hits in the engine: a chat's next turn holds the last one's answer.
        `checkpoints` are blocks that will hold the recurrent state at the end of their column,
        though the step ends elsewhere.
        """
        prompt, saves = self._prompts[request_id], []
        offers = zip(prompt.pools, tables, strict=True)
        wanted = [pool.offer(computed, table, checkpoints) for pool, table in offers]
        granted = self._grant(prompt, wanted)
        for at, (pool, columns) in enumerate(zip(prompt.pools, granted, strict=True)):
            if columns:
                saves.append(self._transfer(prompt, at, columns, tables))
                self._supervisor.begin_save(prompt.ticket)
            for column in columns:
                pool.present[column] = True
        prompt.next_save = min(pool.next_whole for pool in prompt.pools)
        if granted != wanted:
            # Nothing after a gap could be loaded, so the rest of the prompt goes too.
            prompt.next_save = math.inf
            for pool, ranks, columns in zip(prompt.pools, self._stores, wanted, strict=True):
                rest = pool.lacking(range(min(columns, default=pool.offered), len(pool.present)))
                count_dropped(prompt.ticket.owner.holder.salt, "write_rate", len(rest) * len(ranks))
        return saves

    def end(self, request_id: str) -> None:
        if (prompt := self._prompts.pop(request_id, None)) and prompt.lookup:
            prompt.lookup.cancel()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _has_answer(self, prompt: _Prompt) -> bool:
        """Take the store's answer if it has come. A prompt whose lookup has failed is ended."""
        if (lookup := prompt.lookup) is None:
            return True
        if not lookup.done() and self._clock() < prompt.deadline:
            return False
        if not lookup.done() or lookup.exception():
            self._rest(prompt.ticket.request_id)
            return False
        prompt.pools, prompt.lookup, prompt.next_save = lookup.result(), None, 0
        coarsest = min((pool.fingerprints for pool in prompt.pools), key=len)
        prompt.returns = self._budget.conversations.note(prompt.ticket.owner.holder, coarsest)
        return True

    def _grant(self, prompt: _Prompt, wanted: list[list[int]]) -> list[list[int]]:
        """The columns that the budget allows, of those wanted in each pool."""
        take = functools.partial(
            self._budget.take, prompt.ticket.owner.holder.tenant, prompt.returns
        )
        sizes = [sum(store.block_bytes for store in ranks) for ranks in self._stores]
        if len(wanted) == 1:
            return [wanted[0][: take(len(wanted[0]), sizes[0])]]
        # A hit needs every pool's part at one token, so a step is saved whole or not at all.
        total = sum(len(columns) * size for columns, size in zip(wanted, sizes, strict=True))
        return wanted if total and take(1, total) else [[] for _ in wanted]

    def _transfer(
        self, prompt: _Prompt, pool: int, columns: Sequence[int], tables: Tables
    ) -> Transfer:
        ticket, fingerprints = prompt.ticket, prompt.pools[pool].fingerprints
        return Transfer(
            ticket.request_id,
            ticket.owner.holder.salt,
            self._supervisor.ledger.lease(ticket),
            pool,
            [fingerprints[column] for column in columns],
            [tables[pool][column] for column in columns],
        )

    def _look_up(
        self, salt: Salt, token_ids: Sequence[int], adapter: str | None
    ) -> list[StoredBlocks]:
        ring, found = self._pod.ring(), []
        chains = {
            size: _fingerprints(ring, token_ids, size, self._lookahead, adapter)
            for size in {spec.block_size for spec in self._supervisor.pools}
        }
        for spec, ranks in zip(self._supervisor.pools, self._stores, strict=True):
            fingerprints = chains[spec.block_size]
            pool = StoredBlocks(spec, fingerprints, [False] * len(fingerprints), self._grain)
            for column in self._present(pool, ranks, salt):
                pool.present[column] = True
            found.append(pool)
        return found

    def _present(self, pool: StoredBlocks, ranks: list[BlockStore], salt: Salt) -> list[int]:
        """The columns of which the store has every rank's share."""
        columns, each = pool.lacking(range(len(pool.present))), len(ranks)
        fingerprints = [pool.fingerprints[column] for column in columns]
        by_block = zip(*(store.addresses(salt, fingerprints) for store in ranks), strict=True)
        addresses = [address for shares in by_block for address in shares]
        if pool.spec.kind is PoolKind.PREFIX:
            return columns[: self._entries.count_present(addresses) // each]
        shares = self._entries.which_present(addresses)
        return [one for at, one in enumerate(columns) if all(shares[at * each : (at + 1) * each])]

    def _rest(self, request_id: str) -> None:
        self.end(request_id)
        if self._clock() >= self._resting_until:
            log.warning("got no answer from the store, and skips it for %g s", REST_SECONDS)
            self._resting_until = self._clock() + REST_SECONDS


def _fingerprints(
    ring: Keyring, token_ids: Sequence[int], size: int, lookahead: int, adapter: str | None
) -> list[bytes]:
    """One for each block whose bytes the prompt and the adapter determine."""
    found = chain(ring, token_ids, size)
    if lookahead:
        key, ends = ring.identity_key("drafted-prompt"), range(size, len(token_ids) + 1, size)
        following = [token_ids[end : end + lookahead] for end in ends]
        pairs = zip(found, following, strict=True)
        found = [keyed_hash(key, one, *after) for one, after in pairs if len(after) == lookahead]
    if adapter:
        key = ring.identity_key("adapted-prompt")
        found = [keyed_hash(key, adapter, one) for one in found]
    return found

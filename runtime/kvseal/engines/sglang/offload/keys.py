"""HiCache's name for a page, which is all that it tells a back end.

Its own is a plain hash of the salt and the tokens. Ours says whose the page is, as a salt does but
with no tag, because SGLang logs these names. A keyed hash chain over the prompt follows.
"""

import array
from collections.abc import Sequence
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.managers import cache_controller
from sglang.srt.managers.req_types import MM_PAD_SHIFT_VALUE
from sglang.srt.mem_cache import utils

from kvseal.core.encoding import keyed_hash
from kvseal.core.salt import BODY, SHAPE, Salt
from kvseal.engines.contract import RESERVED_LABEL, PolicySnapshot
from kvseal.engines.patches import nothing
from kvseal.engines.sglang.patches import STORE

OWNER_DIGITS = 2 * BODY.size
# The owner of pages that are never stored.
NOBODY = "0" * OWNER_DIGITS


class _Chain:
    def __init__(self) -> None:
        self.key = b"\0"
        self.adapters: dict[str, str] = {}

    def seed(self, extra_key: str | None, salt: str | None) -> str:
        """The chain's first link. Only a salt that was verified gets as far as the tree."""
        owner = salt[:OWNER_DIGITS] if salt and SHAPE.fullmatch(salt) else NOBODY
        # An adapter's id depends on its folder. Its name does not, and the revision has its hash.
        return owner + keyed_hash(self.key, self.adapters.get(extra_key or "", extra_key)).hex()

    def extend(self, key: Any, before: str, page_size: int) -> list[str]:
        tokens = key.raw_token_ids()
        # The tokens that stand for an image need not say which it is.
        if key.media_identity.boundaries or max(tokens, default=0) >= MM_PAD_SHIFT_VALUE:
            before = NOBODY + before[OWNER_DIGITS:]
        return self.names(tokens, before, page_size, ahead=key.is_bigram)

    def names(self, token_ids: Sequence[int], before: str, page_size: int, ahead: int) -> list[str]:
        """A draft's KV for a token depends on the next one, so a name then looks one `ahead`."""
        owner, link = before[:OWNER_DIGITS], bytes.fromhex(before[OWNER_DIGITS:])
        tokens, names = array.array("q", token_ids), []
        for start in range(0, len(tokens) - ahead, page_size):
            link = keyed_hash(self.key, link, tokens[start : start + page_size + ahead].tobytes())
            names.append(owner + link.hex())
        return names


_chain = _Chain()


def install(settings: Any) -> None:
    adapters = resolving_view(settings).lora_paths or ()
    _chain.adapters = {one.lora_id: f"adapter {one.lora_name}" for one in adapters}
    STORE.replace(utils, "storage_namespace_seed", _chain.seed)
    STORE.replace(utils, "get_hash_str", _chain.extend)
    STORE.replace(cache_controller, "ensure_native_hash", nothing)


def follow(snapshot: PolicySnapshot) -> None:
    if snapshot.ring:
        _chain.key = snapshot.ring.identity_key("prompt-page")


def of_prompt(request: Any, page_size: int, ahead: int) -> list[str]:
    """The names that the whole pages of a request's prompt will have."""
    tokens = request.origin_input_ids
    seed = _chain.seed(request.extra_key, request.cache_salt)
    whole = (len(tokens) - ahead) // page_size * page_size + ahead
    return _chain.names(tokens[:whole], seed, page_size, ahead)


def parse(names: Sequence[str]) -> tuple[Salt | None, list[bytes]]:
    """The salt and the fingerprints of one prompt's pages. With no salt, they are never stored."""
    owner = names[0][:OWNER_DIGITS] if names else NOBODY
    _, label, generation, bucket, digest = BODY.unpack(bytes.fromhex(owner))
    if label.hex() == RESERVED_LABEL or not all(name.startswith(owner) for name in names):
        return None, []
    salt = Salt(label.hex(), generation, bucket, digest.hex())
    return salt, [bytes.fromhex(name[OWNER_DIGITS:]) for name in names]

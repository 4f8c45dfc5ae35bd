"""HiCache's name for a page, which is all that it tells a back end.

Its own is a plain hash of the salt and the tokens. Ours says whose the page is, as a salt does but
with no tag, because SGLang logs these names. A keyed hash chain over the prompt follows.
"""

import array
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.managers import cache_controller
from sglang.srt.mem_cache import utils

from kvseal.core.encoding import keyed_hash
from kvseal.core.keyring import Keyring
from kvseal.core.salt import BODY, SHAPE, Salt
from kvseal.engines.patches import replace
from kvseal.state.snapshot import RESERVED_LABEL

OWNER_DIGITS = 2 * BODY.size
# The owner of pages that are never stored.
NOBODY = "0" * OWNER_DIGITS


class _Chain:
    def __init__(self) -> None:
        self.key = b"\0"
        self.adapters: dict[str, str] = {}

    def seed(self, extra_key: str | None, salt: str | None) -> str:
        """Only a salt that was verified gets as far as the tree."""
        owner = salt[:OWNER_DIGITS] if salt and SHAPE.fullmatch(salt) else NOBODY
        # An adapter's id depends on its folder. Its name does not, and the revision has its hash.
        return owner + keyed_hash(self.key, self.adapters.get(extra_key or "", extra_key)).hex()

    def extend(self, key: Any, before: str, page_size: int) -> list[str]:
        owner, link = before[:OWNER_DIGITS], bytes.fromhex(before[OWNER_DIGITS:])
        tokens, names = array.array("q", key.raw_token_ids()), []
        for start in range(0, len(tokens), page_size):
            link = keyed_hash(self.key, link, tokens[start : start + page_size].tobytes())
            names.append(owner + link.hex())
        return names


_chain = _Chain()


def install(settings: Any) -> None:
    adapters = resolving_view(settings).lora_paths or ()
    _chain.adapters = {one.lora_id: f"adapter {one.lora_name}" for one in adapters}
    replace(utils, "storage_namespace_seed", _chain.seed)
    replace(utils, "get_hash_str", _chain.extend)
    # It compiles SGLang's own hash, for a minute, in each new pod.
    replace(cache_controller, "ensure_native_hash", lambda: None)


def follow(ring: Keyring) -> None:
    _chain.key = ring.identity_key("prompt-page")


def parse(name: str) -> tuple[Salt, bytes] | None:
    """A page's salt and its fingerprint, unless it is never stored."""
    _, label, generation, bucket, digest = BODY.unpack(bytes.fromhex(name[:OWNER_DIGITS]))
    salt = Salt(label.hex(), generation, bucket, digest.hex())
    return (
        None if salt.tenant_label == RESERVED_LABEL else (salt, bytes.fromhex(name[OWNER_DIGITS:]))
    )

"""SGLang's real cache of media embeddings, round an encoder that counts its calls."""

from array import array
from unittest import mock

import torch
from sglang.srt.managers import mm_schedule
from sglang.srt.managers.req_types import (
    MM_PAD_SHIFT_VALUE,
    Modality,
    MultimodalDataItem,
    MultimodalInputs,
)
from sglang.srt.mem_cache.radix_cache import RadixKey

from kvseal.engines.sglang.offload import keys
from tests.sglang.inside.core import tokens


def send_image(core, name, tenant, before=(), after=(1,), **more):
    item = MultimodalDataItem(modality=Modality.IMAGE, feature=torch.ones(4, 2))
    item.offsets = [(len(before), len(before) + 3)]
    item.set_pad_value()
    core.add(
        name, [*before, *[99] * 4, *after], tenant, media=MultimodalInputs(mm_items=[item]), **more
    )


def encodings(core):
    """How often one image is encoded for two tenants, each of whom reads it in two chunks."""
    encode = mock.Mock(side_effect=lambda _: torch.ones(4, 2))
    for tenant in ("acme", "zephyr"):
        send_image(core, tenant, tenant, max_tokens=9)
    core.step(3)
    for tenant in ("acme", "zephyr"):
        items = core.requests[tenant].multimodal_inputs.mm_items
        for start in (0, 2):
            mm_schedule._get_chunked_embedding_by_item(encode, items, start, 2, torch.device("cpu"))
    kept = [one.embedding for one in mm_schedule.embedding_cache.mm_cache.values()]
    core.drain()
    return encode.call_count, kept


def test_an_image_is_encoded_for_each_tenant_and_is_zeroed_when_its_request_ends(core):
    count, kept = encodings(core)
    assert (count, len(kept), len(mm_schedule.embedding_cache)) == (2, 2, 0)
    assert not any(one.any() for one in kept)


def test_a_stock_core_gives_one_tenant_anothers_embedding_and_keeps_it(stock):
    count, (kept,) = encodings(stock)
    assert (count, bool(kept.all()), len(mm_schedule.embedding_cache)) == (1, True, 1)


def test_nothing_that_follows_an_image_is_stored(stored):
    """SGLang says so in the salt, in the key, or only by the tokens that stand for the image."""
    with mock.patch.object(stored.scheduler._storage._entries, "put_many") as put:
        send_image(stored, "first", "acme", after=tokens(9))
        stored.drain()
    assert stored.is_sound("first")
    put.assert_not_called()
    seed = keys._chain.seed(None, stored.requests["first"]._user_cache_salt)
    for first, is_stored in ((9, True), (MM_PAD_SHIFT_VALUE, False)):
        names = keys._chain.extend(RadixKey(array("q", [first, 9, 9, 9])), seed, 4)
        assert bool(keys.parse(names)[0]) == is_stored

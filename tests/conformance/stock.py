"""The controls: what the engine does with no kvseal."""

import pytest

from tests.conformance.steps import evict
from tests.support.processes import eventually
from tests.vllm.pod import BLOCK, tokens


class Stock:
    @pytest.mark.parametrize("salt", [None, "a salt that anyone can guess"])
    def test_a_stock_engine_gives_anyone_the_hit(self, stock, salt):
        prompt = tokens(2 * BLOCK + 9)
        assert stock.complete(prompt, salt).cached == 0
        assert stock.complete(prompt, salt).cached == 2 * BLOCK

    def test_with_no_store_a_prompt_that_left_the_pool_is_a_miss(self, stock):
        prompt = tokens(2 * BLOCK + 9)
        stock.complete(prompt, None)
        evict(stock, None)
        assert stock.complete(prompt, None).cached == 0

    def test_a_reset_of_the_cache_leaves_every_value_in_the_pool(self, flavour, stock):
        stock.complete(tokens(2 * BLOCK + 9), "acme")
        held = stock.pool()
        assert eventually(lambda: stock.request(flavour.flush, {})[0] == 200)
        assert stock.pool() == held != {}

    def test_a_request_is_given_blocks_that_still_hold_anothers_values(self, stock):
        evict(stock, "acme")
        stock.complete(tokens(2 * BLOCK + 9), "zephyr", max_tokens=1, name="next")
        assert stock.inspect("found_in_blocks", "next") == 3

    def test_with_a_stale_block_id_a_request_is_answered_from_anothers_block(self, stock):
        prompt = tokens(BLOCK + 1)
        stock.complete(prompt, "zephyr")
        sound, before = stock.complete(prompt, "zephyr"), stock.pool()
        stock.complete(tokens(2 * BLOCK), "acme", max_tokens=1)
        theirs = next(block for block, now in stock.pool().items() if now != before.get(block))
        stock.inspect("plant", "reader", theirs)
        misled = stock.complete(prompt, "zephyr", name="reader")
        assert misled.cached == sound.cached == BLOCK
        assert misled.output != sound.output

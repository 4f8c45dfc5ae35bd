"""A release that has moved what kvseal hooks does not start, and says what is missing."""

import os
import sys
from unittest import mock

import pytest
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from kvseal.engines.grammars.patches import XGRAMMAR
from kvseal.engines.sglang import patches
from tests.conformance.moving import each_row_stops_the_start, move, tables_in
from tests.sglang.inside import core


def last_words(monkeypatch, owner, name):
    """Of a start in a child, since a process can hold only one scheduler."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            move(monkeypatch, owner, name)
            with mock.patch.object(core.stock.logger, "error") as said:
                try:
                    core.Core("--max-total-tokens=64", "--context-length=64")
                finally:
                    logged = said.call_args and said.call_args.args[0].splitlines()[-1]
                    os.write(writing, (logged or str(sys.exception())).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as words:
        os.waitpid(child, 0)
        return words.read()


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (UnifiedRadixCache, "pretty_print"),
        (MHATokenToKVPool, "is_quantized_kv_cache"),
    ],
)
def test_a_hook_that_has_moved_stops_the_start_by_name(monkeypatch, owner, name):
    said = last_words(monkeypatch, owner, name)
    assert "lacks a hook that kvseal needs" in said
    assert name in said


def test_each_row_that_is_missing_or_has_another_signature_stops_the_start_by_name():
    for table in [*tables_in(patches), XGRAMMAR]:
        each_row_stops_the_start(table)

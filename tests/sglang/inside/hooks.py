"""A release that has moved what kvseal hooks does not start, and says what is missing."""

import os
from unittest import mock

import pytest
from sglang.srt.constrained.grammar_manager import GrammarManager
from sglang.srt.managers.req import Req
from sglang.srt.managers.scheduler import SchedulerInvariantChecker
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from tests.conformance.renaming import rename_field
from tests.sglang.inside import core


def last_words(monkeypatch, owner, name):
    """Of a start in a child, since a process can hold only one scheduler."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            rename_field(monkeypatch, owner, name)
            with mock.patch.object(core.stock.logger, "error") as said:
                try:
                    core.Core("--max-total-tokens=64", "--context-length=64")
                finally:
                    os.write(writing, said.call_args.args[0].splitlines()[-1].encode())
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
        (SchedulerInvariantChecker, "run"),
        (Req, "skip_radix_cache_insert"),
        (GrammarManager, "process_req_with_grammar"),
        (CacheInitParams, "tree_core_backend"),
        (MHATokenToKVPool, "is_quantized_kv_cache"),
    ],
)
def test_a_hook_that_has_moved_stops_the_start_by_name(monkeypatch, owner, name):
    said = last_words(monkeypatch, owner, name)
    assert "lacks a hook that kvseal needs" in said
    assert name in said

"""Which of an engine's tensors stop its start. Each engine's own tests plant one in its runner."""

import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from kvseal.core.errors import ConfigError
from kvseal.state.accounting import account_for

POOL = torch.zeros(4, 8)


@dataclass(slots=True)
class Slotted:
    last: object


def judge(**attributes):
    runner = SimpleNamespace(pool=[POOL], **attributes)
    account_for({"runner": runner}, [POOL], {"runner.sampl*": "reviewed", "runner.model": "too"})


def with_buffer(module):
    module.register_buffer("last", torch.zeros(4))
    return module


@pytest.mark.parametrize(
    ("value", "name"),
    [
        (torch.zeros(4), "runner.new,"),
        (torch.zeros(4, dtype=torch.uint8), "runner.new,"),
        (torch.eye(2).to_sparse(), "runner.new,"),
        ({"a": [(torch.zeros(4),)]}, "runner.new[a][0][0],"),
        (Slotted(torch.zeros(4, dtype=torch.float8_e4m3fn)), "runner.new.last,"),
        (with_buffer(torch.nn.Module()), "runner.new._buffers[last],"),
    ],
)
def test_a_tensor_that_could_hold_kv_is_refused_by_name(value, name):
    with pytest.raises(ConfigError) as refusal:
        judge(new=value)
    assert name in str(refusal.value)


def test_views_of_a_pool_weights_and_bookkeeping_pass():
    judge(view=POOL[1:].T, weight=torch.nn.Linear(2, 2), ids=torch.arange(9), scale=torch.ones(1))


def test_what_is_reviewed_passes_under_any_name():
    sampler, model = SimpleNamespace(top_p=torch.ones(4)), torch.nn.Sequential(torch.nn.Module())
    judge(sampler=sampler, alias=sampler.top_p[1:], model=model, layer=with_buffer(model[0]))


def test_a_reviewed_part_does_not_vouch_for_what_it_reaches_through_the_runner():
    runner = SimpleNamespace(new=torch.zeros(4))
    runner.sampler = SimpleNamespace(runner=runner)
    with pytest.raises(ConfigError, match=r"runner\.new"):
        account_for({"runner": runner}, [], {"runner.sampler": "reviewed"})


def test_what_has_no_memory_of_its_own_passes():
    dead = weakref.proxy(torch.nn.Module())
    judge(gone=dead, sampler=dead, shape=torch.zeros(4, device="meta"))


def test_integers_do_not_pass_where_every_tensor_is_state():
    with pytest.raises(ConfigError, match=r"layers\[packed\]"):
        account_for({"layers": {"packed": torch.arange(4)}}, [POOL], {}, all_state=True)

"""The scratch memory into which kernels gather KV."""

from types import SimpleNamespace

import pytest
import torch
from vllm.v1.worker import workspace

from kvseal.engines.vllm import workspaces
from tests.vllm.inside import core as rig
from tests.vllm.inside.isolation import SECRET


@pytest.fixture
def gathering(monkeypatch):
    """Makes each runner's steps copy KV to a kernel's workspace, its draft's and the shared one."""
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    workspace.init_workspace_manager(torch.device("cpu"))
    [shared] = workspace.current_workspace_manager().get_simultaneous(((4,), torch.float32))
    with torch.inference_mode():
        copies = [torch.zeros(4), torch.zeros(4), shared.zero_()]
    builders = [SimpleNamespace(chunked_prefill_workspace=one) for one in copies[:2]]
    own, drafts = ([[SimpleNamespace(metadata_builders=[one])]] for one in builders)

    class Gathering(rig.Runner):
        def __init__(self, *args):
            super().__init__(*args)
            self.attn_groups, self.speculator = own, SimpleNamespace(attn_groups=drafts)

        @torch.inference_mode()
        def attend(self, name, tokens, computed):
            for copy in copies if not computed else ():
                copy.fill_(tokens[0])
            return super().attend(name, tokens, computed)

    monkeypatch.setattr(rig, "Runner", Gathering)
    yield lambda: [bool(copy.any()) for copy in copies]
    workspace.reset_workspace_manager()


def test_gathered_kv_is_zeroed_once_the_engine_is_idle(gathering, asynchronous):
    for sealed in (False, True):
        rig.Core(asynchronous, sealed=sealed).run("a", SECRET)
        assert gathering() == [not sealed] * 3


def test_gathered_kv_lasts_a_second_on_a_busy_engine_and_goes_when_it_stops(gathering):
    core, now = rig.Core(False), [0.0]
    scratch = core.worker._kvseal._workspaces
    scratch._clock = lambda: now[0]
    scratch.zero()
    core.add("a", SECRET, max_tokens=9)
    core.step(2)
    assert gathering() == [True] * 3
    now[0] += workspaces.BUSY_SECONDS
    core.step()
    assert gathering() == [False] * 3
    core.add("b", SECRET, "zephyr")
    core.step()
    assert gathering() == [True] * 3
    core.worker.shutdown()
    assert gathering() == [False] * 3

"""What several ranks need, in one process. `tests/sglang/test_models.py` runs them live."""

from types import SimpleNamespace
from unittest import mock

from sglang.srt.managers import io_struct

from kvseal.engines.sglang import ranks
from kvseal.engines.sglang.environment import RENDEZVOUS


def stage(number):
    alone = SimpleNamespace(rank_in_group=0, world_size=1, broadcast_object=lambda sent: sent)
    ends = {"is_first_rank": number == 0, "is_last_rank": number == 1}
    pipeline = SimpleNamespace(rank_in_group=number, world_size=2, **ends)
    with mock.patch.object(ranks, "get_parallel"):
        return ranks.Ranks(SimpleNamespace(dp_tp_group=alone, pp_group=pipeline))


def test_every_stage_learns_what_the_last_has_found_by_the_same_message(monkeypatch, tmp_path):
    monkeypatch.setenv(RENDEZVOUS, (tmp_path / "meeting").as_uri())

    def message(found):
        carried = []
        return [list(stage(0).agree(list, carried)), stage(1).agree(lambda: found, carried)]

    assert [message(["slow"]), message([]), message([])] == [[[], []], [["slow"]] * 2, [[], []]]


def test_a_group_takes_a_policy_before_the_requests_that_were_sent_behind_it(stored):
    kinds = ("TokenizedGenerateReqInput", "SetInternalStateReq", "ProfileReq")
    before, policy, other, behind = (
        mock.Mock(spec=getattr(io_struct, kind)) for kind in (*kinds, kinds[0])
    )
    split = stored.scheduler.request_receiver._split_work_and_control_reqs
    assert split([before, policy, other, behind]) == ([before, policy, behind], [other])

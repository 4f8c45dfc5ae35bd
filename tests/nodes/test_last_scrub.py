"""What a pod says of its blocks as it stops."""

import itertools
import os
from types import SimpleNamespace

import pytest

from kvseal.engines.launch import fatal, last_scrub
from kvseal.engines.launch.last_scrub import LastScrub


@pytest.mark.parametrize(
    ("ranks", "blocks"),
    [([(0, 3), (0, 3), (1, 2), (1, 2)], 5), ([], 0), ([(0, 3), (0, None)], None)],
    ids=["each block once", "no rank had started", "one rank did not zero"],
)
def test_a_pod_reports_its_blocks_only_if_every_rank_has_zeroed(
    tmp_path, monkeypatch, ranks, blocks
):
    (folder := tmp_path / "ranks").mkdir()
    (message := tmp_path / "message").touch()
    env = {last_scrub.FOLDER: str(folder), last_scrub.REPORT: str(message)}
    processes = SimpleNamespace(environ=os.environ | env, getpid=itertools.count().__next__)
    monkeypatch.setattr(last_scrub, "os", processes)
    for group, count in ranks:
        rank = LastScrub(group)
        if count is not None:
            rank.done(count)
    last_scrub.report()
    assert last_scrub.blocks_in(message.read_text()) == blocks


def test_a_start_that_swallows_its_signal_still_reports_as_it_is_ended(tmp_path, monkeypatch):
    (cause := tmp_path / "cause").touch()
    monkeypatch.setenv(fatal._FILE, str(cause))
    monkeypatch.setenv(last_scrub.REPORT, str(message := tmp_path / "message"))
    monkeypatch.setattr(os, "_exit", (statuses := []).append)
    fatal._leave()
    assert (statuses, last_scrub.blocks_in(message.read_text())) == ([0], 0)

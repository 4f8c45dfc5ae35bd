"""`kvseal doctor`, on small pools."""

from unittest import mock

import pytest
import torch

from kvseal.cli import main
from kvseal.doctor import examination, pools, tables
from kvseal.doctor.result import Result
from kvseal.state.kernels.torch_blocks import Copier, Zeroer
from kvseal.state.kernels.torch_checks import Checks
from kvseal.state.scrubber import Scrubber

SHAPES = [pools.Shape("together", 2, (4, 2, 8)), pools.Shape("apart", 2, (4, 1, 8), apart=True)]


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(pools, "SHAPES", SHAPES)
    monkeypatch.setattr(pools, "MOST_SAVED_BYTES", 256)
    monkeypatch.setattr(tables, "SEQUENCES", 2)
    monkeypatch.setattr(tables, "TOKENS", 32)
    monkeypatch.setattr(tables, "TURNS", 1)
    monkeypatch.setattr("signal.signal", mock.Mock())


def failures(gpu):
    lines = list(examination.examine(gpu, 1024, gpu.stall))
    results = [line for line in lines if isinstance(line, Result)]
    assert len(results) == 14
    return {result.name for result in results if result.verdict == "FAILED"}


def test_a_sound_device_passes(gpu):
    assert failures(gpu) == set()


@pytest.mark.parametrize(
    ("part", "job", "failed"),
    [
        (Checks, "_confine_blocks", "vLLM's, of blocks"),
        (Checks, "_confine_slots", "SGLang's, of slots"),
        (Zeroer, "_zero", "zeroing"),
        (Copier, "_scatter", "sealed transfers"),
    ],
)
def test_a_device_that_leaves_a_job_undone_fails_its_check(gpu, part, job, failed):
    with mock.patch.object(part, job):
        assert failed in failures(gpu)


def test_the_command_prints_each_check_and_fails_if_one_does(capsys):
    command = ["doctor", "--device=cpu", "--pool-mib=1"]
    assert main(command) == 0
    printed = capsys.readouterr().out
    assert printed.startswith(f"cpu: no GPU, torch {torch.__version__}")
    assert (printed.count("of a fill"), printed.count("sealed transfers: saves")) == (2, 1)
    with mock.patch.object(Scrubber, "zero"):
        assert main(command) == 1
    out, error = capsys.readouterr()
    assert ("FAILED  zeroing" in out, "do not trust this node" in error) == (True, True)


@pytest.mark.parametrize(
    ("args", "said"),
    [
        ([], "sees no GPU"),
        (["--device=cuda:3"], "there is no device cuda:3; torch sees cpu"),
        (["--device=cpu", "--pool-mib=0"], "--pool-mib must be 1 or more"),
    ],
)
def test_bad_input_is_named(capsys, args, said):
    with mock.patch.object(torch.cuda, "device_count", return_value=0):
        assert main(["doctor", *args]) == 1
    assert said in capsys.readouterr().err

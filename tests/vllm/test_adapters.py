"""`--adapter NAME=FOLDER`: just the adapters that were measured, as they were measured."""

import json

import pytest
import torch
from safetensors.torch import save_file

from kvseal.core.errors import KvsealError
from kvseal.engines.launch import adapters
from kvseal.engines.vllm.launcher import _lora_args
from kvseal.provenance.fingerprint import fingerprint


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (folder := tmp_path / "legal").mkdir()
    (folder / "adapter_config.json").write_text('{"r": 8, "rank_pattern": {"q_proj": 24}}')
    save_file({"lora_A": torch.ones(8, 4)}, folder / "adapter_model.safetensors")
    monkeypatch.setenv("KVSEAL_ADAPTERS", json.dumps({"legal": fingerprint(folder).weights}))
    return folder


def test_the_engine_gets_a_copy_that_a_later_write_does_not_reach(folder, tmp_path):
    copies = adapters.copy_verified(adapters.parse([f"legal={folder}"], "model"), tmp_path)
    (folder / "adapter_config.json").write_text("{}")
    assert fingerprint(copies["legal"]).weights == adapters.stamped()["legal"]
    _, module, *flags = _lora_args(copies)
    assert json.loads(module) == {"name": "legal", "path": str(copies["legal"])}
    assert flags == ["--enable-lora", "--max-lora-rank=32"]


def test_an_adapter_that_was_replaced_under_its_name_is_refused(folder, tmp_path):
    save_file({"lora_A": torch.zeros(8, 4)}, folder / "adapter_model.safetensors")
    with pytest.raises(KvsealError, match="is not the adapter legal that was measured"):
        adapters.copy_verified({"legal": folder}, tmp_path)


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ([], "legal is in KVSEAL_ADAPTERS, and has no --adapter"),
        (["legal=a", "other=b"], "other is not in KVSEAL_ADAPTERS"),
        (["legal=a", "legal=b"], "more than one"),
        (["model=a"], "more than one"),
        (["legal"], "takes NAME=FOLDER"),
    ],
)
def test_adapters_that_are_not_just_the_measured_ones_are_refused(folder, given, reason):
    with pytest.raises(KvsealError, match=reason):
        adapters.parse(given, "model")


@pytest.mark.parametrize("text", ["[]", "{", '{"legal": 1}'])
def test_stamps_that_are_not_names_and_hashes_are_refused(monkeypatch, text):
    monkeypatch.setenv("KVSEAL_ADAPTERS", text)
    with pytest.raises(KvsealError, match="KVSEAL_ADAPTERS must be"):
        adapters.stamped()


@pytest.mark.parametrize("text", ["", "[]", '{"r": null}', '{"r": Infinity}'])
def test_an_adapter_that_gives_no_rank_is_named(folder, text):
    (folder / "adapter_config.json").write_text(text)
    with pytest.raises(KvsealError, match="the adapter legal has no adapter_config"):
        adapters.largest_rank({"legal": folder})

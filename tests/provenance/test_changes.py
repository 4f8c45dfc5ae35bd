"""A running pod judges its model's files by their contents."""

import hashlib
import itertools
import os
import shutil
from dataclasses import replace

import pytest

from kvseal.core.errors import KvsealError
from kvseal.engines.launch.verification import Verification
from kvseal.provenance.fingerprint import fingerprint
from tests.provenance.test_fingerprint import write
from tests.store.rig import ACME

FILES = {"model.safetensors": "weights", "config.json": "{}", "tokenizer.json": "{}"}
SECONDS = itertools.count(1)


@pytest.fixture
def model(tmp_path):
    return write(tmp_path / "model", FILES)


@pytest.fixture
def adapter(tmp_path):
    return write(tmp_path / "adapter", {"adapter_model.safetensors": "weights"})


@pytest.fixture
def running(model, adapter):
    stamps = replace(ACME, **vars(fingerprint(model)))
    verification = Verification(model, stamps, pytest.fail, [("legal", adapter)])
    verification.finish()
    return verification


def touch(file):
    """To a time of its own, since a clock's tick can outlast two writes."""
    os.utime(file, (0, next(SECONDS)))


def rewrite(file, text):
    file.write_text(text)
    touch(file)


def chmod(file):
    file.chmod(0o600)


def copy_over(file):
    shutil.copy(file, file.with_name(".copy")).replace(file)


@pytest.mark.parametrize("change", [chmod, touch, copy_over])
def test_what_leaves_the_contents_alone_changes_no_file(running, model, adapter, change):
    for file in (*model.iterdir(), *adapter.iterdir()):
        change(file)
    assert running.changed_files() == []


def test_other_contents_of_the_same_size_are_a_change_until_they_are_put_back(
    running, model, adapter
):
    files = (model / "model.safetensors", adapter / "adapter_model.safetensors")
    for file in files:
        rewrite(file, "WEIGHTS")
    for _ in range(2):
        assert running.changed_files() == ["model.safetensors", "legal/adapter_model.safetensors"]
    for file in files:
        rewrite(file, "weights")
    assert running.changed_files() == []


def test_a_file_that_is_added_or_removed_is_a_change(running, model):
    (model / "config.json").rename(model / "generation_config.json")
    assert running.changed_files() == ["config.json", "generation_config.json"]


def test_only_a_file_that_was_touched_is_read_again_and_only_once(running, model, monkeypatch):
    read, digest = [], hashlib.file_digest
    monkeypatch.setattr(
        hashlib, "file_digest", lambda file, name: read.append(file.name) or digest(file, name)
    )
    touch(model / "config.json")
    rewrite(model / "model.safetensors", "of another size")
    assert running.changed_files() == running.changed_files() == ["model.safetensors"]
    assert read == [str(model / "config.json")]


def test_a_file_that_cannot_be_read_is_called_that_and_tried_again(running, model, monkeypatch):
    def denied(*_):
        raise PermissionError

    touch(model / "config.json")
    with monkeypatch.context() as patch:
        patch.setattr(hashlib, "file_digest", denied)
        assert running.changed_files() == ["config.json (cannot be read)"]
    assert running.changed_files() == []
    model.rename(model.with_name("unmounted"))
    assert running.changed_files() == [f"{name} (cannot be read)" for name in sorted(FILES)]


def test_contents_that_are_put_back_while_the_engine_loads_still_stop_the_start(running, model):
    rewrite(model / "model.safetensors", "planted")
    rewrite(model / "model.safetensors", "weights")
    with pytest.raises(KvsealError, match="changed while the engine was loading"):
        running.finish()


def test_a_draft_model_is_verified_and_then_watched_as_the_model_is(model, adapter, monkeypatch):
    stamps, failures = replace(ACME, **vars(fingerprint(model))), []
    monkeypatch.setenv("KVSEAL_DRAFT", "0" * 64)
    with pytest.raises(KvsealError, match="is not the draft model that was measured"):
        Verification(model, stamps, failures.append, draft_folder=adapter).finish()
    assert len(failures) == 1

    monkeypatch.setenv("KVSEAL_DRAFT", fingerprint(adapter).weights)
    verification = Verification(model, stamps, pytest.fail, draft_folder=adapter)
    verification.finish()
    rewrite(adapter / "adapter_model.safetensors", "altered")
    assert verification.changed_files() == ["(draft)/adapter_model.safetensors"]
    with pytest.raises(KvsealError, match="changed while the engine was loading"):
        verification.finish()

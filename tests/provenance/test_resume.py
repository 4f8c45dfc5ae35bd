"""A download that is killed, fails or meets another one."""

import fcntl
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kvseal.core.errors import FingerprintError
from kvseal.provenance import cache as caching
from kvseal.provenance.cache import fetch_into_cache, require_in_cache
from kvseal.provenance.download import JOURNAL, PIECES
from kvseal.provenance.fetch import fetch
from kvseal.provenance.fingerprint import fingerprint
from kvseal.provenance.origins import FetchError
from kvseal.provenance.source import Source, cache_folder
from tests.provenance.test_fingerprint import SHARDS, write
from tests.support.processes import eventually

SOURCE = Source.parse("hf://acme/llm")
FILES = {"config.json": "{}", "tokenizer.json": "{}", SHARDS[0]: "first", SHARDS[1]: "second"}


@pytest.fixture
def hub(start_hub):
    return start_hub(FILES)


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture
def kept(out, tmp_path):
    """Where a cache keeps the model."""
    model = fingerprint(write(tmp_path / "model", FILES))
    return out / cache_folder(model.weights, model.tokenizer)


def names(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*")}


def finished(folder):
    return sum(len(journal.read_text().splitlines()) for journal in folder.rglob(JOURNAL))


@pytest.mark.engine
def test_a_killed_download_goes_on_with_the_files_that_it_lacks_and_leaves_no_pieces(
    hub, out, kept
):
    hub.stalls = SHARDS[1]
    command = [Path(sys.executable).with_name("kvseal"), "measure", str(SOURCE), out]
    with subprocess.Popen([*command, "--cache=model"]) as killed:
        try:
            eventually(lambda: hub.stalled.is_set() and finished(out) == len(FILES) - 1)
        finally:
            killed.kill()
    assert list(out.rglob(f"{PIECES}/*"))
    hub.stalls, hub.downloads = None, []

    require_in_cache(SOURCE, kept, adapter=False)
    assert hub.downloads == [SHARDS[1]]
    assert (list(out.iterdir()), names(kept)) == ([kept], {*FILES, JOURNAL})


def test_the_pieces_of_a_killed_download_are_gone_before_the_next_needs_the_room(hub, out):
    piece = write(out, {f"{PIECES}/{SHARDS[1]}.1a2b": "half"}) / PIECES / f"{SHARDS[1]}.1a2b"
    hub.stalls = SHARDS[1]
    with ThreadPoolExecutor() as pool:
        pool.submit(fetch, SOURCE, out)
        hub.stalled.wait(60)
        left = piece.exists()
        hub.go_on.set()
    assert not left


def test_a_download_that_failed_goes_on_too(hub, out):
    hub.refuses = SHARDS[1]
    with pytest.raises(FetchError, match="answered 403"):
        fetch_into_cache(SOURCE, out, adapter=False)
    assert not list(out.rglob(PIECES))
    hub.refuses = None
    fetch_into_cache(SOURCE, out, adapter=False)
    assert sorted(hub.downloads) == sorted(FILES)


def test_only_what_is_missing_or_not_in_the_journal_is_downloaded_again(hub, out):
    hub.files = {"a.bin": "a"}
    fetch(SOURCE, out)
    fetch(SOURCE, out)
    assert hub.downloads == ["a.bin"]
    (out / "a.bin").unlink()
    fetch(SOURCE, out)
    (out / JOURNAL).write_text((out / JOURNAL).read_text()[:20])
    fetch(SOURCE, out)
    assert hub.downloads == ["a.bin"] * 3


def test_nothing_of_a_branchs_former_commit_stays_and_the_users_own_files_do(hub, out, tmp_path):
    fetch(SOURCE, write(out, {"notes.md": "mine"}))
    hub.files = {"config.json": '{"new": 1}', "model.safetensors": "new"}
    fetch(SOURCE, out)
    assert names(out) == {*hub.files, "notes.md", JOURNAL}
    assert fingerprint(out) == fingerprint(write(tmp_path / "new", hub.files))


def test_neither_a_hub_nor_a_journal_reaches_outside_the_folder(hub, out, tmp_path):
    hub.files["../planted.json"] = "{}"
    write(tmp_path, {"theirs.json": "{}", f"out/{JOURNAL}": '["../theirs.json", "1"]\n'})
    fetch(SOURCE, out)
    assert [path.name for path in tmp_path.glob("*.json")] == ["theirs.json"]


def test_pods_that_start_together_download_once(hub, out, kept, monkeypatch):
    asking, flock = threading.Semaphore(0), fcntl.flock

    def noted(file, how):
        if str(getattr(file, "name", "")).startswith(f"{out}/{caching.DRAFT}"):
            asking.release()
        flock(file, how)

    monkeypatch.setattr(fcntl, "flock", noted)
    hub.stalls = SHARDS[1]
    with ThreadPoolExecutor() as pool:
        pods = [pool.submit(require_in_cache, SOURCE, kept, adapter=False) for _ in range(3)]
        arrived = [asking.acquire(timeout=60) for _ in pods]
        hub.go_on.set()
    assert (arrived, [pod.result() for pod in pods]) == ([True] * 3, [None] * 3)
    assert (sorted(hub.downloads), list(out.iterdir())) == (sorted(FILES), [kept])


def test_a_pod_that_waited_for_the_lock_keeps_the_next_one_out(out, monkeypatch):
    lock, flock, waits = out / "draft.lock", fcntl.flock, []

    def until_its_holder_ends(file, how):
        if not waits:
            waits.append(lock.unlink())
        flock(file, how)

    monkeypatch.setattr(fcntl, "flock", until_its_holder_ends)
    with caching._locked(out / "draft"), lock.open("a") as next_pod, pytest.raises(BlockingIOError):
        flock(next_pod, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_a_folder_that_lost_a_file_in_mid_download_is_never_measured(hub, out):
    hub.stalls = SHARDS[1]
    with ThreadPoolExecutor() as pool:
        download = pool.submit(fetch, SOURCE, out)
        try:
            eventually((out / "tokenizer.json").exists)
            (out / "tokenizer.json").unlink()
        finally:
            hub.go_on.set()
    with pytest.raises(FetchError, match="another download"):
        download.result()


def test_what_is_not_a_model_takes_no_room_in_the_cache(hub, out):
    del hub.files[SHARDS[0]]
    with pytest.raises(FingerprintError, match="is missing"):
        fetch_into_cache(SOURCE, out, adapter=False)
    assert names(out) == set()


def test_a_draft_that_nobody_has_written_to_for_a_day_is_deleted(hub, out, kept):
    write(out, {".download-old/new/a.bin": "a", ".download-busy/new/a.bin": "a", "other/a": "a"})
    for path in out.rglob("*"):
        os.utime(path, (1, 1))
    (out / ".download-busy/new/a.bin").touch()
    fetch_into_cache(SOURCE, out, adapter=False)
    assert {path.name for path in out.iterdir()} == {".download-busy", "other", kept.name}

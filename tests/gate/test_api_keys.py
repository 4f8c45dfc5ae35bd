import asyncio
import hashlib
import os
import shutil
import tempfile
import time
from pathlib import Path
from unittest import mock

import pytest

from kvseal import Keyring
from kvseal.core.boundary import tenant_label
from kvseal.gate.identity import api_keys, key_file, key_folder
from tests.gate.rig import ACME, ZEPHYR, started
from tests.support.processes import eventually

pytestmark = pytest.mark.engine

FIRST, SECOND, REVOKED = (f"sk-{name}-0123456789" for name in ("first", "second", "revoked"))


def mount(folder, version, files):
    """Update a folder in the order that a kubelet does."""
    data = folder / "..data"
    old = data.resolve() if data.is_symlink() else None
    (folder / version).mkdir()
    for name, text in files.items():
        (folder / version / name).write_text(text)
    (folder / "..data_tmp").symlink_to(version)
    (folder / "..data_tmp").replace(data)
    for path in folder.glob("[!.]*"):
        path.unlink()
    for name in files:
        (folder / name).symlink_to(f"..data/{name}")
    if old:
        shutil.rmtree(old)


@pytest.mark.parametrize(
    "values",
    [
        [],
        [""],
        ["Bearer"],
        ["Bearer wrong"],
        ["Bearer caf\xe9"],
        [ACME],
        [f"Basic {ACME}"],
        [f"Bearer {ACME}, Bearer {ZEPHYR}"],
        [f"Bearer {ACME}", f"Bearer {ACME}"],
        [f"Bearer {ACME}", f"Bearer {ZEPHYR}"],
    ],
)
def test_anything_but_one_known_key_is_a_401_in_openais_shape(gate, values):
    reply = gate.ask(key=None, headers=[("Authorization", value) for value in values])
    assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert reply.error.keys() == {"message", "type", "param", "code"}
    assert not gate.engine.received


@pytest.mark.parametrize(
    ("authorization", "key"),
    [
        (f"Bearer {ACME}", "sk-ant-of-another-service"),
        (f"Bearer {ACME}", ""),
        (f"Bearer {ACME}", "caf\xe9"),
        (f"Bearer {ACME}", ACME),
        ("Bearer sk-of-another-service", ACME),
        ("Bearer", ACME),
        ("Basic cHJveHk6cGFzcw==", ACME),
    ],
)
def test_a_key_is_served_beside_one_that_names_no_other_tenant(gate, authorization, key):
    salt = gate.salt(key=None, headers=[("Authorization", authorization), ("X-Api-Key", key)])
    assert salt.boundary_digest == gate.digest("acme")


@pytest.mark.parametrize(
    ("bearer", "key", "cause"), [(ACME, ZEPHYR, "two callers"), (FIRST, SECOND, "not valid")]
)
def test_two_keys_are_refused_if_they_name_two_tenants_or_none(gate, bearer, key, cause):
    reply = gate.ask(key=bearer, headers=[("X-Api-Key", key)])
    assert (reply.status, cause in reply.error["message"]) == (401, True)
    assert not gate.engine.received


def test_two_keys_of_one_tenant_are_served(own_gate):
    (own_gate.keys / "acme").write_text(f"{ACME}\n{FIRST}")
    eventually(lambda: own_gate.ask(key=FIRST).status == 200)
    assert own_gate.salt(headers=[("X-Api-Key", FIRST)]).boundary_digest == own_gate.digest("acme")


def test_the_scheme_may_have_any_case(gate):
    assert gate.ask(key=None, headers=[("Authorization", f"bearer  {ACME}")]).status == 200


def test_a_digest_admits_its_key_but_is_no_key_itself(own_gate):
    digest = hashlib.sha256(b"sk-hashed").hexdigest()
    (own_gate.keys / "acme").write_text(f"{ACME}\nsha256:{digest}\n")
    eventually(lambda: own_gate.ask(key="sk-hashed").status == 200)
    assert own_gate.salt(key="sk-hashed").boundary_digest == own_gate.digest("acme")
    assert [own_gate.ask(key=key).status for key in (digest, f"sha256:{digest}")] == [401, 401]


def test_a_mounted_secret_adds_and_revokes_keys_with_no_restart(own_gate):
    mount(own_gate.keys, "..2026_01", {"acme": FIRST, "zephyr": ZEPHYR})
    eventually(lambda: own_gate.ask(key=FIRST).status == 200)
    mount(own_gate.keys, "..2026_02", {"acme": SECOND})
    eventually(lambda: own_gate.ask(key=SECOND).status == 200)
    assert own_gate.salt(key=SECOND).boundary_digest == own_gate.digest("acme")
    assert [own_gate.ask(key=key).status for key in (FIRST, ZEPHYR)] == [401, 401]


def test_a_secret_that_is_swapped_while_it_is_read_is_read_again(tmp_path, monkeypatch):
    mount(tmp_path, "..old", {"acme": FIRST, "zephyr": FIRST})
    read_file = key_folder._read_file

    def read_then_swap(*args):
        keys = read_file(*args)
        if not (tmp_path / "..new").exists():
            mount(tmp_path, "..new", {"acme": SECOND, "zephyr": SECOND})
        return keys

    monkeypatch.setattr(key_folder, "_read_file", read_then_swap)
    found = {name: file.keys.digests for name, file in key_folder.read(tmp_path, {}).items()}
    assert found == {name: {key_file.digest_of(SECOND)} for name in ("acme", "zephyr")}


def test_only_the_files_that_changed_are_opened_again(tmp_path, monkeypatch):
    monkeypatch.setattr(key_folder, "SETTLING_NANOSECONDS", -1)
    for tenant in ("acme", "zephyr"):
        (tmp_path / tenant).write_text(FIRST)
    before = key_folder.read(tmp_path, {})
    (tmp_path / "acme").write_text(SECOND)
    after = key_folder.read(tmp_path, before)
    assert after["zephyr"] is before["zephyr"]
    assert after["acme"].keys.digests == {key_file.digest_of(SECOND)}


def test_a_file_that_could_not_be_read_is_tried_again(tmp_path, monkeypatch):
    monkeypatch.setattr(key_folder, "SETTLING_NANOSECONDS", -1)
    (tmp_path / "acme").write_text(FIRST)
    with mock.patch.object(key_folder, "_keys_in", side_effect=OSError(5, "I/O error")):
        failed = key_folder.read(tmp_path, {})
    assert failed["acme"].keys.problems == ("it cannot be read: I/O error",)
    assert key_folder.read(tmp_path, failed)["acme"].keys.digests == {key_file.digest_of(FIRST)}


def test_a_file_that_has_only_just_changed_is_not_trusted_to_have_stayed_so(tmp_path, monkeypatch):
    monkeypatch.setattr(key_folder, "SETTLING_NANOSECONDS", 2**60)
    monkeypatch.setattr(key_folder, "stamp_of", lambda *_: (1, time.time_ns() >> 50 << 50, 1))
    (tmp_path / "acme").write_text(FIRST)
    before = key_folder.read(tmp_path, {})
    (tmp_path / "acme").write_text(SECOND)
    assert key_folder.read(tmp_path, before)["acme"].keys != before["acme"].keys


def test_an_idle_gate_scans_its_folder_seldom_but_sees_a_new_file_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(key_folder, "SETTLING_NANOSECONDS", -1)
    monkeypatch.setattr(api_keys, "SCAN_SHARE", 1e-12)
    monkeypatch.setattr(api_keys, "MAX_SCAN_PAUSE_SECONDS", 3600)
    keys, scans, read = api_keys.ApiKeys(tmp_path, Keyring.generate), [], key_folder.read
    monkeypatch.setattr(key_folder, "read", lambda *args: scans.append(1) or read(*args))
    asyncio.run(keys.refresh())
    assert not scans
    stamp = key_folder.stamp_of(tmp_path)
    eventually(lambda: tempfile.mkdtemp(dir=tmp_path) and key_folder.stamp_of(tmp_path) != stamp)
    asyncio.run(keys.refresh())
    assert scans == [1]


def test_a_revoked_key_is_refused_at_once_and_not_at_the_next_scan():
    with started(limits={"server.WATCH_SECONDS": 3600}) as gate:
        assert gate.ask().status == 200
        (gate.keys / "acme").write_text(FIRST)
        assert [gate.ask(key=key).status for key in (ACME, ZEPHYR)] == [401, 200]
        mount(gate.keys, "..2026_01", {"acme": FIRST})
        assert [gate.ask(key=key).status for key in (ZEPHYR, FIRST)] == [401, 200]


def test_a_shared_key_is_refused_and_its_tenants_keep_their_others(own_gate):
    digest = hashlib.sha256(ACME.encode()).hexdigest()
    (own_gate.keys / "zephyr").write_text(f"{ZEPHYR}\nsha256:{digest}")
    eventually(lambda: "share a key" in own_gate.log_text())
    eventually(lambda: own_gate.ask(key=ACME).status == 401)
    assert own_gate.ask(key=ZEPHYR).status == 200


def test_bad_files_lock_out_nobody_else_and_are_logged_by_label(own_gate):
    keys = own_gate.keys
    (keys / "acme").write_bytes(b"\xff\xfe\x00secret words")
    (keys / "empty").touch()
    (keys / "huge").write_text(f"{SECOND}\n" * 2**16)
    (keys / "folder").mkdir()
    (keys / "dangling").symlink_to(Path("nowhere"))
    os.mkfifo(keys / "pipe")
    for backup in ("zephyr~", "zephyr.bak", ".zephyr.swp", "#zephyr#"):
        (keys / backup).write_text(f"{ZEPHYR}\n{REVOKED}")
    (keys / "newcomer").write_text(FIRST)
    eventually(lambda: own_gate.ask(key=FIRST).status == 200)
    eventually(lambda: b"api_key_problems 6.0" in own_gate.admin("/metrics").body)
    statuses = [own_gate.ask(key=key).status for key in (ZEPHYR, ACME, SECOND, REVOKED)]
    assert statuses == [200, 401, 401, 401]
    assert f"tenant {tenant_label(own_gate.ring, 'acme')}: line 1" in own_gate.log_text()
    assert not any(text in own_gate.log_text() for text in ("acme", "dangling", "secret words"))

"""What an engine compiles as it starts: where it goes, and who may be given it."""

import asyncio
import importlib
import os
import shutil
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest

from kvseal import Keyring
from kvseal.core.pod import Pod
from kvseal.engines.api.watch import Watch
from kvseal.engines.launch import caches, compiled, launcher
from kvseal.engines.vllm.settings import VLLM
from tests.golden.samples import RING
from tests.operator.test_pod_fields import pods
from tests.vllm.mounts import mount

KERNEL, CODE = ".triton/cache/ABC/kernel.cubin", b"machine code"


@pytest.fixture(autouse=True)
def own_process():
    with (
        mock.patch.dict(os.environ),
        mock.patch.multiple(sys, path=sys.path[:], pycache_prefix=None),
        mock.patch.object(compiled, "_missed", []),
    ):
        yield


class Claim:
    def __init__(self, root):
        self.root, self.folder, self.env = root, root / "claim", mount(root)
        self.folder.mkdir()
        os.environ[compiled.VARIABLE] = str(self.folder)

    def start(self, name, **env):
        """Returns a new pod's home."""
        (home := self.root / name).mkdir(exist_ok=True)
        os.environ["HOME"] = str(home)
        compiled.restore(Pod.from_env(self.env | env))
        return home

    def fill(self):
        write(self.start("first") / KERNEL, CODE)
        become_ready()
        [archive] = self.folder.iterdir()
        return archive


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def become_ready(first_request=lambda: None):
    with mock.patch.object(threading, "Thread") as thread:
        compiled.keep()
    first_request()
    for call in thread.call_args_list:
        call.kwargs["target"](*call.kwargs["args"])


def files_in(home):
    return {
        str(one.relative_to(home)): one.read_bytes() for one in home.rglob("*") if one.is_file()
    }


@pytest.fixture
def claim(tmp_path):
    return Claim(tmp_path)


def test_the_next_pod_of_a_revision_starts_with_what_the_first_compiled(claim):
    archive = claim.fill()
    sealed, home = archive.read_bytes(), claim.start("second")
    assert files_in(home) == {KERNEL: CODE}
    assert (home / KERNEL).stat().st_mtime == (claim.root / "first" / KERNEL).stat().st_mtime
    become_ready()
    assert archive.read_bytes() == sealed
    assert CODE not in sealed


@pytest.mark.parametrize("other", ["revision", "image", "keyring", "key"])
def test_nobody_else_is_given_it_even_under_their_own_name(claim, other):
    archive, env = claim.fill(), {"KVSEAL_REVISION": "f" * 16} if other == "revision" else {}
    if other == "image":
        os.environ["KVSEAL_IMAGE_DIGEST"] = "sha256:other"
    if other == "keyring":
        Keyring.generate().save(claim.env["KVSEAL_KEYRING"])
    if other == "key":
        Keyring.load(path := claim.env["KVSEAL_KEYRING"]).staged().rotated().save(path)
    archive.rename(compiled.Archive(claim.folder, claim.root, Pod.from_env(claim.env | env)).path)
    assert files_in(claim.start("second", **env)) == {}


@pytest.mark.parametrize(
    "damage",
    [
        lambda sealed: sealed[:-20] + bytes([sealed[-20] ^ 1]) + sealed[-19:],
        lambda sealed: sealed[:-1],
        lambda sealed: sealed[:9],
        lambda sealed: b"\2" + sealed[1:],
    ],
    ids=["a flipped bit", "cut short", "a stump", "a later version"],
)
def test_a_damaged_archive_is_a_miss_and_is_replaced(claim, damage):
    archive = claim.fill()
    archive.write_bytes(damage(archive.read_bytes()))
    home = claim.start("second")
    assert files_in(home) == {}
    write(home / KERNEL, b"compiled again")
    become_ready()
    assert files_in(claim.start("third")) == {KERNEL: b"compiled again"}


def test_a_pipe_in_its_place_holds_no_start_up(claim, caplog):
    (archive := claim.fill()).unlink()
    os.mkfifo(archive)
    assert files_in(claim.start("second")) == {}
    assert "not a plain file" in caplog.text


def test_no_byte_of_a_forgery_is_written_to_the_pods_disk(claim):
    os.truncate(claim.fill(), 1 << 20)
    with mock.patch("tempfile.TemporaryFile") as made:
        made.return_value.__exit__.return_value = False
        assert files_in(claim.start("second")) == {}
    made.return_value.__enter__.return_value.write.assert_not_called()


def test_only_the_engines_own_files_from_before_the_first_request_are_kept(claim):
    home = claim.start("first")
    own = f"{caches.BYTECODE}/kvseal/runtime/kvseal.d/kvseal/state/guard.pyc"
    for name in (KERNEL, ".triton/rewritten", ".cache/huggingface/token", own):
        write(home / name, CODE)
    (home / ".triton/link").symlink_to(claim.env["KVSEAL_KEYRING"])

    def first_request():
        write(home / ".triton/new", b"a shape that a tenant used")
        write(home / ".triton/rewritten", b"a shape that a tenant used")
        os.utime(home / ".triton/rewritten", (1, 1))

    become_ready(first_request)
    assert files_in(claim.start("second")) == {KERNEL: CODE}


def test_a_container_that_is_restarted_keeps_nothing_since_it_may_have_served(claim):
    write(claim.root / "first" / KERNEL, CODE)
    claim.start("first")
    become_ready()
    assert list(claim.folder.iterdir()) == []


def test_a_claim_that_cannot_be_written_stops_nothing(claim, caplog):
    write(claim.start("first") / KERNEL, CODE)
    claim.folder.rmdir()
    become_ready()
    assert "could not keep what was compiled" in caplog.text


def test_an_archive_that_no_pod_has_used_for_a_week_is_dropped(claim):
    old, used = claim.folder / "old.compiled", claim.fill()
    for path in (old, used, other := claim.folder / "not ours"):
        path.touch()
        os.utime(path, (1, 1))
    claim.start("second")
    claim.start("third", KVSEAL_REVISION="f" * 16)
    become_ready()
    assert [path.exists() for path in (old, used, other)] == [False, True, True]


def test_the_frozen_sample_still_opens(claim):
    RING.save(claim.env["KVSEAL_KEYRING"])
    for sample in (Path(__file__).parents[1] / "golden").glob("*.compiled"):
        shutil.copy(sample, claim.folder)
    assert files_in(claim.start("first")) == {KERNEL: CODE}


@pytest.fixture
def image(tmp_path):
    """A read-only folder of packages."""
    sys.path.append(str(folder := tmp_path / "image"))
    read_only = mock.patch.object(os, "access", lambda path, _: folder not in path.parents)
    with read_only, mock.patch.dict(sys.modules):
        yield folder


@pytest.mark.parametrize("has_bytecode", [True, False])
def test_bytecode_goes_to_the_home_only_if_the_image_has_none(image, has_bytecode):
    write(source := image / "an_engine" / "__init__.py", b"")
    if has_bytecode:
        write(Path(importlib.util.cache_from_source(source)), b"")
    caches.cache_bytecode("an_engine")
    wanted = None if has_bytecode else str(Path.home() / caches.BYTECODE)
    assert os.environ.get("PYTHONPYCACHEPREFIX") == sys.pycache_prefix == wanted


def test_flashinfer_finds_its_kernels_in_a_folder_that_it_can_write(image, tmp_path):
    package, scratch = image / caches.CUBINS, tmp_path / caches.MIRROR
    write(package / "__init__.py", b"import pathlib; FOLDER = pathlib.Path(__file__).parent")
    for name in ("kernel.cubin", "kernel.cubin.lock"):
        write(package / "cubins" / "moe" / name, CODE)
    before = files_in(image)
    os.environ["HOME"] = str(tmp_path)
    write(scratch / caches.CUBINS / "from the last start", b"")
    caches.mirror_cubins()
    folder = importlib.import_module(caches.CUBINS).FOLDER / "cubins" / "moe"
    assert (folder / "kernel.cubin").read_bytes() == CODE
    (folder / "kernel.cubin.lock").write_bytes(b"")
    (folder / "include").symlink_to("elsewhere")
    assert files_in(image) == before
    assert os.environ["PYTHONPATH"].split(os.pathsep)[0] == str(scratch)


@pytest.mark.parametrize("uri", ["hf://a/b", "pvc://weights/b"])
def test_an_engine_may_write_one_folder_of_the_caches_claim_and_no_weights(uri):
    pod, _ = pods(model={"uri": uri, "cacheClaimName": "cache"})
    claims = {one["name"] for one in pod["volumes"] if "persistentVolumeClaim" in one}
    engine = pod["containers"][0]
    mounts = [one for one in engine["volumeMounts"] if one["name"] in claims]
    writable = [(one["subPath"], one["mountPath"]) for one in mounts if not one["readOnly"]]
    told = [("compiled", one["value"]) for one in engine["env"] if one["name"] == compiled.VARIABLE]
    assert writable == told == [("compiled", "/kvseal/compiled")] * uri.startswith("hf")


def test_a_launch_restores_them_before_the_engine_is_imported(claim):
    claim.fill()
    os.environ |= claim.env | {"HOME": str(home := claim.root / "second")}
    args = ["--model-dir", str(claim.root), "--socket", "engine.sock"]
    unrelated = ("logs", "check_settings", "set_env", "Verification")
    with mock.patch.multiple(launcher, **dict.fromkeys(unrelated, mock.DEFAULT)):
        launcher._prepare(VLLM, {}, launcher.argument_parser(VLLM).parse_args(args))
    assert files_in(home) == {KERNEL: CODE}


def test_the_files_are_listed_before_the_engine_admits_a_request(claim):
    with mock.patch("kvseal.engines.api.watch.StoreState"):
        watch, passed = Watch(mock.Mock(), Pod.from_env(claim.env), mock.Mock()), []
    with mock.patch.object(compiled, "keep", side_effect=lambda: passed.append(watch._passed)):
        assert asyncio.run(watch._test([])) == "passed"
    assert passed == [False]

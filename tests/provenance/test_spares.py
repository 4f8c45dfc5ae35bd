"""Spare copies of the weights are not downloaded, and no hash changes for it."""

import hashlib
import subprocess

import pytest

from kvseal.cli import main
from kvseal.core.errors import FingerprintError
from kvseal.provenance import spares
from kvseal.provenance.fetch import NO_TENSORS, fetch
from kvseal.provenance.fingerprint import fingerprint
from kvseal.provenance.source import Source
from tests.provenance.test_fingerprint import INDEX, SHARDS, coreutils, index_of, write

pytestmark = pytest.mark.engine

SOURCE = Source.parse("hf://acme/llm")
ORIGINALS = ["model--00001-of-00002.safetensors", "model--00002-of-00002.safetensors"]
BINS = ["pytorch_model-00001-of-00002.bin", "pytorch_model-00002-of-00002.bin"]
SPARE = [*(f"original/{name}" for name in ORIGINALS), "metal/model.bin", *BINS]
SPARE += ["original/consolidated.00.pth", "consolidated.00.pth", "openvino/openvino_model.bin"]
# Each of these is loaded by some engine, for some model.
ALSO_LOADED = ["consolidated.safetensors", "2_Dense/pytorch_model.bin", "sparse_linear.pt"]
NEEDED = {name: f"of {name}" for name in [*SHARDS, *ALSO_LOADED]} | {
    INDEX: index_of(*SHARDS),
    f"original/{INDEX}": index_of(*ORIGINALS),
    "pytorch_model.bin.index.json": index_of(*BINS),
    "config.json": "{}",
    "tokenizer.json": "{}",
}
REPOSITORY = NEEDED | {name: f"of {name}" for name in SPARE}


def line(name):
    return f"{hashlib.sha256(REPOSITORY[name].encode()).hexdigest()}  {name}\n"


@pytest.fixture
def whole(tmp_path):
    return write(tmp_path / "whole", REPOSITORY)


@pytest.fixture
def lean(tmp_path):
    return write(tmp_path / "lean", NEEDED | {spares.LIST: "".join(map(line, SPARE))})


def test_only_the_copy_that_is_loaded_is_downloaded_and_pins_hold(start_hub, whole, tmp_path):
    hub = start_hub(REPOSITORY)
    fetch(SOURCE, tmp_path / "out")
    assert sorted(hub.downloads) == sorted(NEEDED)
    assert fingerprint(tmp_path / "out") == fingerprint(whole)


def test_the_hash_is_that_of_every_file_and_sha256sum_can_write_the_list(whole):
    expected = coreutils(whole, sorted(REPOSITORY.keys() - {"tokenizer.json"}))
    shed = f'sha256sum "$@" > {spares.LIST} && rm "$@"'
    subprocess.run(["sh", "-c", shed, "sh", *SPARE], cwd=whole, check=True)
    assert fingerprint(whole).weights == expected


def test_a_mirror_that_tells_no_hashes_gives_every_copy(start_hub, whole, tmp_path):
    start_hub(REPOSITORY).digest = hashlib.sha1
    fetch(SOURCE, tmp_path / "out")
    assert not (tmp_path / "out" / spares.LIST).exists()
    assert fingerprint(tmp_path / "out") == fingerprint(whole)


def test_a_download_that_was_published_again_keeps_its_list(start_hub, whole, tmp_path):
    listed = "".join(map(line, SPARE[1:]))
    start_hub(NEEDED | {SPARE[0]: REPOSITORY[SPARE[0]], spares.LIST: listed})
    fetch(SOURCE, tmp_path / "out")
    assert fingerprint(tmp_path / "out") == fingerprint(whole)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "original/model.safetensors"])
def test_the_only_copy_is_not_spare(start_hub, tmp_path, name):
    hub = start_hub({name: "weights"})
    fetch(SOURCE, tmp_path / "out")
    assert hub.downloads == [name]


def test_no_weights_brings_all_the_rest(start_hub, tmp_path):
    hub = start_hub(REPOSITORY)
    assert main(["fetch", str(SOURCE), str(tmp_path / "out"), "--no-weights"]) == 0
    assert sorted(hub.downloads) == sorted(name for name in NEEDED if name.endswith(".json"))


def test_no_weights_leaves_their_names_and_a_whole_download_fills_them_in(
    start_hub, whole, tmp_path
):
    start_hub(REPOSITORY)
    fetch(SOURCE, out := tmp_path / "out", weights=False)
    named = {name for name in NEEDED if name.endswith(".safetensors") and "/" not in name}
    assert {one.name: one.read_bytes() for one in out.glob("*.safetensors")} == dict.fromkeys(
        named, NO_TENSORS
    )
    fetch(SOURCE, out)
    fetch(SOURCE, out, weights=False)
    assert fingerprint(out) == fingerprint(whole)


def test_a_file_that_is_there_is_hashed_whatever_the_list_says(lean, whole):
    assert fingerprint(write(lean, {"metal/model.bin": "planted"})) != fingerprint(whole)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", *ALSO_LOADED])
def test_the_list_cannot_stand_in_for_a_file_that_is_loaded(lean, name):
    (lean / name).unlink()
    with pytest.raises(FingerprintError, match=f"lists '{name}', which is no spare copy"):
        fingerprint(write(lean, {spares.LIST: line(name)}))


def test_what_the_engines_index_names_must_be_there_wherever_it_lies(lean):
    with pytest.raises(FingerprintError, match="which is missing"):
        fingerprint(write(lean, {INDEX: index_of(*SHARDS, SPARE[0])}))


def test_a_list_reads_the_same_however_it_was_saved(lean, whole):
    text = (lean / spares.LIST).read_text().replace("  ", " *./").replace("\n", " \r\n\r\n")
    assert fingerprint(write(lean, {spares.LIST: f"\ufeff{text}"})) == fingerprint(whole)


def test_a_line_that_is_not_a_hash_and_a_name_is_refused_by_number(lean):
    with pytest.raises(FingerprintError, match=r"line 2 of .* is not as sha256sum writes it"):
        fingerprint(write(lean, {spares.LIST: f"{line(SPARE[0])}metal/model.bin\n"}))

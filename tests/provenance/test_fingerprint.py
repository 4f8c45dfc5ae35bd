import hashlib
import json
import os
import re
import shutil
import subprocess
import threading
import tracemalloc
from pathlib import Path

import pytest

from devcluster.setup.models import tiny_model
from kvseal.cli import main
from kvseal.core.errors import FingerprintError
from kvseal.provenance import completeness, files
from kvseal.provenance import fingerprint as module
from kvseal.provenance.fingerprint import Fingerprint, fingerprint

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = "model.safetensors.index.json"
WEIGHTS = [*SHARDS, INDEX, "config.json", "modeling_x.py", "lora/adapter_model.safetensors"]
TOKENIZER = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"


def index_of(*shards):
    return json.dumps({"weight_map": dict(enumerate(shards))})


def write(folder, contents):
    for name, text in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture
def model(tmp_path):
    contents = {name: json.dumps({"name": name}) for name in WEIGHTS + TOKENIZER}
    return write(tmp_path / "model", contents | {INDEX: index_of(*SHARDS)})


def coreutils(folder, names):
    command = ["sh", "-c", 'sha256sum "$@" | LC_ALL=C sort | sha256sum', "sh", *names]
    return subprocess.check_output(command, cwd=folder, text=True)[:64]


def moved(model, contents):
    """Which hashes differ once `contents` is written."""
    before, after = vars(fingerprint(model)), vars(fingerprint(write(model, contents)))
    return [name for name in before if before[name] != after[name]]


def test_the_fingerprint_is_frozen(model):
    assert fingerprint(model) == Fingerprint(
        "5995ce530b3e5e874574ade3138e171139b2bf675f2f0b553bc324beb77c86a9",
        "52fbf997c1917adbc73b40696cd5c3d34a9929a2e77267aaf170c4c1c06d1500",
    )


@pytest.mark.engine
def test_coreutils_give_the_same_hashes(model):
    write(model, {"é b.json": "{}"})
    expected = coreutils(model, [*WEIGHTS, "é b.json"]), coreutils(model, TOKENIZER)
    assert fingerprint(model) == Fingerprint(*expected)


@pytest.mark.engine
def test_the_manual_gives_a_models_hash_in_a_folder_of_links_like_the_hubs(tmp_path):
    page = (Path(__file__).parents[2] / "docs/library.md").read_text()
    recipe = re.search(r"```sh\n(sha256sum config.*)\n", page)[1]
    folder = write(tmp_path, {"generation_config.json": "{}"})
    for file in tiny_model().iterdir():
        if not (link := folder / file.name).exists():
            link.symlink_to(file)
    printed = subprocess.check_output(["sh", "-c", recipe], cwd=folder, text=True)
    assert fingerprint(folder).weights == printed[:64]


def test_a_copy_has_the_same_fingerprint_however_it_was_made(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy", copy_function=os.symlink)
    litter = [".git/HEAD", ".cache/huggingface/x.lock", ".gitattributes", "lost+found/x"]
    litter += ["__pycache__/modeling_x.pyc", "__MACOSX/x", "._config.json", "Thumbs.db"]
    litter += ["README.md", "LICENSE", "License-MIT.txt", "onnx/model.onnx", "tf_model.h5"]
    litter += ["runs/events.out.tfevents.17.host", "x.mlpackage/weight.bin", "figure.PNG"]
    assert fingerprint(write(copy, dict.fromkeys(litter, LFS_POINTER))) == fingerprint(model)


@pytest.mark.parametrize("name", WEIGHTS + TOKENIZER)
def test_one_more_byte_changes_the_hash_that_covers_its_file(model, name):
    expected = "weights" if name in WEIGHTS else "tokenizer"
    assert moved(model, {name: (model / name).read_text() + " "}) == [expected]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((name, "weights") for name in ("generation_config.json", "adapter_config.json")),
        *((name, "weights") for name in ("a.future-format", "readme.py", "license/x.py")),
        ("events.out.tfevents.1.py", "weights"),
        *((name, "tokenizer") for name in ("tokenization_x.py", "merges.txt", "vocab.json")),
        *((name, "tokenizer") for name in ("spiece.model", "more/tools.jinja", "q.tiktoken")),
        ("preprocessor_config.json", "tokenizer"),
    ],
)
def test_a_file_counts_unless_it_is_known_to_be_inert(model, name, expected):
    assert moved(model, {name: "{}"}) == [expected]


def test_swapped_shards_are_another_model(model):
    texts = [(model / name).read_text() for name in reversed(SHARDS)]
    assert moved(model, dict(zip(SHARDS, texts, strict=True))) == ["weights"]


@pytest.mark.parametrize("name", ["pytorch_model.bin", "adapter_model.safetensors", "x.pth"])
@pytest.mark.engine
def test_weights_with_no_tokenizer_are_a_model_or_an_adapter(tmp_path, name):
    found = fingerprint(write(tmp_path, {name: "weights"}))
    assert found == Fingerprint(coreutils(tmp_path, [name]), hashlib.sha256().hexdigest())


def test_a_gguf_file_is_its_own_tokenizer(tmp_path):
    assert moved(write(tmp_path, {"x.gguf": "one"}), {"x.gguf": "two"}) == ["weights", "tokenizer"]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({}, "holds no weights"),
        ({"config.json": "{}", "training_args.bin": "x", "tokenizer.bin": "x"}, "holds no weights"),
        ({"x.safetensors": ""}, "x.safetensors is empty"),
        ({"x.safetensors": LFS_POINTER}, "x.safetensors is a Git LFS pointer"),
        ({"x.bin": "x", "tokenizer.model": LFS_POINTER}, "tokenizer.model is a Git LFS pointer"),
        ({"a.safetensors": "x", INDEX: index_of("b.safetensors")}, "'b.safetensors', which is mis"),
        ({"a.bin": "x", "m.bin.index.json": index_of("b.bin")}, "'b.bin', which is missing"),
        ({"x-00001-of-00003.gguf": "x", "x-00003-of-00003.gguf": "x"}, "x-00002-of-00003.gguf is"),
        ({"x-00000-of-00002.bin": "x"}, "x-00001-of-00002.bin is missing"),
        ({"x.bin": "x", INDEX: "{}"}, "index.json has no weight_map"),
        ({"x.bin": "x", "config.json": "<html>"}, "config.json is not a JSON object"),
        ({"x.bin": "x", "a\nb": "x"}, "a line break in its name"),
    ],
)
def test_a_folder_that_is_not_a_whole_model_is_refused_by_file(tmp_path, contents, message):
    with pytest.raises(FingerprintError, match=re.escape(message)):
        fingerprint(write(tmp_path, contents))


@pytest.mark.parametrize("name", [".hidden.safetensors", "../outside.safetensors", "notes.md"])
@pytest.mark.parametrize("source", [INDEX, "config.json", "tokenizer_config.json"])
def test_a_model_may_not_load_a_file_that_its_fingerprint_leaves_out(model, source, name):
    pointers = {
        INDEX: index_of(*SHARDS, name),
        "config.json": json.dumps({"transformers_weights": name}),
        "tokenizer_config.json": json.dumps({"fast_tokenizer_files": [name]}),
    }
    with pytest.raises(FingerprintError, match="does not cover"):
        fingerprint(write(model, {name: "unmeasured", source: pointers[source]}))


@pytest.mark.parametrize("setting", ["transformers_weights", "fast_tokenizer_files"])
def test_a_model_may_not_load_a_file_by_its_absolute_path(model, setting):
    config = json.dumps({setting: "/where/it/will/be/mounted/.hidden.safetensors"})
    with pytest.raises(FingerprintError, match=f"gives {setting} an absolute path"):
        fingerprint(write(model, {"config.json": config}))


def test_a_path_left_by_the_machine_that_saved_a_tokenizer_is_no_fault(model):
    config = json.dumps({"special_tokens_map_file": __file__})
    assert moved(model, {"tokenizer_config.json": config}) == ["tokenizer"]


def test_a_config_that_takes_over_from_config_json_is_held_to_the_same(model):
    contents = {
        "config.json": json.dumps({"configuration_files": ["config.1.0.0.json"]}),
        "config.1.0.0.json": json.dumps({"transformers_weights": ".hidden.safetensors"}),
        ".hidden.safetensors": "unmeasured",
    }
    with pytest.raises(FingerprintError, match=r"config\.1\.0\.0\.json names '\.hidden"):
        fingerprint(write(model, contents))


def test_the_index_says_what_is_complete_whatever_the_shards_numbers(tmp_path):
    shards = [f"model-{number:05}-of-00126.safetensors" for number in range(125)]
    assert fingerprint(write(tmp_path, dict.fromkeys(shards, "x") | {INDEX: index_of(*shards)}))
    with pytest.raises(FingerprintError, match=r"x-00002-of-00002\.gguf is missing"):
        fingerprint(write(tmp_path, {"x-00001-of-00002.gguf": "with no index"}))
    (tmp_path / shards[7]).unlink()
    with pytest.raises(FingerprintError, match=f"'{shards[7]}', which is missing"):
        fingerprint(tmp_path)


def test_the_index_of_a_format_that_was_not_downloaded_is_no_missing_shard(model):
    assert moved(model, {"pytorch_model.bin.index.json": index_of("a.bin", "b.bin")}) == ["weights"]
    with pytest.raises(FingerprintError, match=r"'b\.bin', which is missing"):
        fingerprint(write(model, {"a.bin": "half of them"}))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (os.mkfifo, "odd is not a regular file"),
        (lambda path: path.symlink_to("nowhere"), "cannot read .*odd"),
        (lambda path: path.symlink_to("."), "odd is a link to a folder that contains it"),
    ],
)
def test_what_cannot_be_read_to_its_end_is_refused(model, make, message):
    make(model / "odd")
    with pytest.raises(FingerprintError, match=message):
        fingerprint(model)


def test_a_folder_with_too_many_files_is_refused(model, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILES", 5)
    with pytest.raises(FingerprintError, match="over 5 files"):
        fingerprint(model)


def on_each_chunk(monkeypatch, action):
    real = module._hash
    monkeypatch.setattr(
        module, "_hash", lambda path, size, _, stop: real(path, size, lambda _: action(path), stop)
    )


def rewrite(path):
    path.write_text("new")
    os.utime(path, (1, 1))


def swap(path):
    shutil.copy2(path, path.with_name(".new")).replace(path)


@pytest.mark.parametrize("change", [rewrite, swap])
def test_a_file_that_changes_while_it_is_read_is_refused(tmp_path, monkeypatch, change):
    on_each_chunk(monkeypatch, change)
    with pytest.raises(FingerprintError, match=r"x\.bin changed while it was read"):
        fingerprint(write(tmp_path, {"x.bin": "old"}))


def test_a_file_that_grew_after_it_was_checked_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(completeness, "check", lambda *_: write(tmp_path, {"x.bin": "longer"}))
    with pytest.raises(FingerprintError, match=r"x\.bin changed"):
        fingerprint(write(tmp_path, {"x.bin": "old"}))


def test_an_error_in_one_file_stops_the_reading_of_the_others(tmp_path, monkeypatch):
    real, chunks = module._hash, []

    def hash_or_fail(path, size, advance, stop):
        if path.name == "bad.bin":
            raise FingerprintError("unreadable")
        return real(path, size, lambda _: chunks.append(stop.wait(30)), stop)

    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    monkeypatch.setattr(module, "_hash", hash_or_fail)
    with pytest.raises(FingerprintError, match="unreadable"):
        fingerprint(write(tmp_path, {"bad.bin": "x", "big.bin": "x" * 5 * module.CHUNK_BYTES}))
    assert len(chunks) <= 1


def test_a_config_too_large_to_parse_is_refused(model, monkeypatch):
    monkeypatch.setattr(completeness, "MAX_JSON_BYTES", 5)
    with pytest.raises(FingerprintError, match=r"config\.json is over"):
        fingerprint(model)


def test_shards_are_hashed_at_the_same_time(tmp_path, monkeypatch):
    meeting, arrivals = threading.Barrier(2, timeout=30), []
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    on_each_chunk(monkeypatch, lambda path: arrivals.append(meeting.wait()))
    fingerprint(write(tmp_path, dict.fromkeys(SHARDS, "x")))
    assert sorted(arrivals) == [0, 1]


def test_memory_does_not_grow_with_a_file(tmp_path):
    (tmp_path / "x.bin").write_bytes(bytes(32 << 20))
    tracemalloc.start()
    fingerprint(tmp_path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 << 20


@pytest.mark.engine
def test_the_command_prints_the_hashes_as_text_json_or_lines_to_check(model, capsys):
    def printed(*options):
        assert main(["fingerprint", str(model), *options]) == 0
        out, err = capsys.readouterr()
        assert not err
        return out

    found = fingerprint(model)
    assert printed().split() == ["weights", found.weights, "tokenizer", found.tokenizer]
    assert json.loads(printed("--json")) == vars(found)
    lines = printed("--list", "weights").encode()
    assert hashlib.sha256(lines).hexdigest() == found.weights
    subprocess.run(["sha256sum", "--check", "--quiet"], input=lines, cwd=model, check=True)


def test_the_command_shows_progress_on_a_terminal(model, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert main(["fingerprint", str(model)]) == 0
    assert "fingerprint: 100%" in capsys.readouterr().err


def test_the_command_names_a_folder_that_is_not_there(tmp_path, capsys):
    assert main(["fingerprint", f"{tmp_path}/absent"]) == 1
    message = f"kvseal: cannot list {tmp_path}/absent: No such file or directory\n"
    assert capsys.readouterr() == ("", message)

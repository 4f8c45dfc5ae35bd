import hashlib
import subprocess
import sys

import pytest

from kvseal.gate.identity.key_file import parse

ONE, TWO = (hashlib.sha256(key).digest() for key in (b"sk-one-0123456789", b"sk-two"))
PLAIN = f"sk-one-0123456789\nsha256:{TWO.hex()}\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_names_the_encoding(encoding):
    assert parse(f"\ufeff{PLAIN}".encode(encoding)).digests == {ONE, TWO}


@pytest.mark.parametrize(
    "text",
    [
        PLAIN.rstrip(),
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace("\n", " \t\u00a0\u200b\n\n\ufeff  "),
        PLAIN + PLAIN + "\x1a",
        f"# café's keys\n#sk-revoked\nsk-one-0123456789  # for CI\nsha256:{TWO.hex()}",
        f"sk-one-0123456789\nSHA256: {TWO.hex().upper()}",
        f"sk-one-0123456789\nsha256:{TWO.hex()}  -",
    ],
)
def test_a_file_is_read_as_people_write_it(text):
    file = parse(text.encode())
    assert (file.digests, file.problems) == ({ONE, TWO}, ())


@pytest.mark.parametrize(
    "line", [b"sha256:abc", b"sha256:", b"two keys", b'"quoted"', b"a,b", b"caf\xe9", b"k\0e\0y"]
)
def test_a_bad_line_is_named_by_number_and_costs_only_itself(line):
    file = parse(b"\n" + line + b"\nsk-one-0123456789")
    assert file.digests == {ONE}
    assert [problem.split(":")[0] for problem in file.problems] == ["line 2 is skipped"]


STRAY = ["x", "null", "---", "{", "changeme", "0123456789abcde", "=" * 40, "abcd" * 10]


@pytest.mark.parametrize("line", STRAY)
def test_a_stray_line_or_a_guessable_key_works_only_by_its_digest(line):
    file = parse(f"{line}\n{PLAIN}".encode())
    assert file.digests == {ONE, TWO}
    [problem] = file.problems
    assert problem.startswith("line 1 is skipped: a key needs 16 characters")
    digest = hashlib.sha256(line.encode())
    assert parse(f"sha256:{digest.hexdigest()}".encode()).digests == {digest.digest()}


@pytest.mark.engine
def test_key_files_are_read_without_importing_a_web_server():
    check = "import sys, kvseal.gate.identity.key_folder; assert 'aiohttp' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_sixteen_random_characters_are_a_key():
    assert parse(b"0123456789abcdef").problems == ()

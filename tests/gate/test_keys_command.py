import pytest

from kvseal import Keyring
from kvseal.cli import main
from kvseal.core.boundary import tenant_label
from kvseal.gate.identity import key_file
from tests.gate.rig import ACME
from tests.support.processes import eventually

pytestmark = pytest.mark.engine


@pytest.fixture
def keys(capsys):
    def run(*words, status=0):
        assert main(["keys", *map(str, words)]) == status
        captured = capsys.readouterr()
        return (captured.err if status else captured.out).strip()

    return run


def test_a_keyring_is_made_staged_rotated_retired_and_replaced(keys, tmp_path):
    path = tmp_path / "keyring.json"
    first = keys("init", path).removeprefix("current").strip()
    label = keys("label", path, "acme")
    assert (path.stat().st_mode & 0o777, label) == (0o600, tenant_label(Keyring.load(path), "acme"))
    _, second, *rest = keys("stage", path).split()
    assert rest == ["current", first]
    assert keys("rotate", path).split() == ["current", second, "previous", first]
    assert keys("retire", path).split() == keys("show", path).split() == ["current", second]
    assert keys("label", path, "acme") == label
    assert second not in keys("replace", path)
    assert keys("label", path, "acme") != label


def test_no_file_is_overwritten_unless_it_is_a_keyring_that_is_to_change(keys, tmp_path):
    (path := tmp_path / "notes").write_text("precious")
    assert "exists" in keys("init", path, status=1)
    assert "damaged" in keys("replace", path, status=1)
    assert path.read_text() == "precious"


def test_an_issued_key_works_with_no_restart_and_only_its_digest_is_kept(keys, own_gate):
    key = keys("issue", own_gate.keys, "acme")
    assert key not in (own_gate.keys / "acme").read_text()
    assert eventually(lambda: own_gate.salt(key=key)).boundary_digest == own_gate.digest("acme")
    assert own_gate.ask(key=ACME).status == 200


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_key_is_added_to_a_file_in_that_files_encoding(keys, tmp_path, encoding):
    (tmp_path / "acme").write_bytes(f"\ufeff{ACME} # the first".encode(encoding))
    wanted = frozenset(map(key_file.digest_of, (ACME, keys("issue", tmp_path, "acme"))))
    assert key_file.parse((tmp_path / "acme").read_bytes()) == key_file.KeyFile(wanted)


def test_a_comment_in_another_encoding_is_left_as_it_was(keys, tmp_path):
    (tmp_path / "acme").write_bytes(before := b"# caf\xe9\r\n")
    keys("issue", tmp_path, "acme")
    assert (tmp_path / "acme").read_bytes().startswith(before + b"sha256:")


def test_no_key_is_added_to_a_file_that_is_not_text(keys, tmp_path):
    (tmp_path / "acme").write_bytes(cut := ACME.encode("utf-16")[:-1])
    assert "save it as UTF-8" in keys("issue", tmp_path, "acme", status=1)
    assert (tmp_path / "acme").read_bytes() == cut


@pytest.mark.parametrize("tenant", ["", "../acme", ".acme", "acme.bak", "a b"])
def test_no_key_is_issued_under_a_name_that_the_gate_would_not_read(keys, tmp_path, tenant):
    assert "a tenant's name is" in keys("issue", tmp_path / "keys", tenant, status=1)
    assert not list(tmp_path.iterdir())

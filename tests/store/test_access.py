"""ACL users, TLS and client certificates, on real servers."""

import itertools
import re
from pathlib import Path

import pytest
import trustme

from kvseal import SealedCache, StoreError
from tests.store.rig import ACME, LONG_EPOCH, TOKENS
from tests.store.servers import Server, cluster

pytestmark = pytest.mark.engine


def works(cache):
    return cache.put(ACME, TOKENS, b"state") and cache.get(ACME, TOKENS) == b"state"


def add_the_guides_user(server):
    guide = (Path(__file__).parents[2] / "docs/library.md").read_text()
    rules = re.search(r"ACL SETUSER kvseal on >PASSWORD (.*?)\n```", guide, re.DOTALL)[1].split()
    server("ACL", "SETUSER", "kvseal", "on", ">secret", *rules)


@pytest.mark.parametrize("flavour", ["redis", "valkey"])
def test_the_guides_acl_is_enough_for_everything(flavour, tmp_path, open_cache, caplog):
    with Server(flavour, tmp_path) as server:
        add_the_guides_user(server)
        cache = open_cache(server.url.replace("//", "//kvseal:secret@") + "/2")
        assert works(cache)
        assert cache.top_tenants() == [(cache.tenant_label(ACME.tenant), 1)]
        assert server.admin.info("keyspace").keys() == {"db2"}
        assert cache.purge(all=True) == 1
        assert server("ACL", "LOG") == []
    assert not caplog.records


@pytest.mark.parametrize(("login", "code"), [("", "NOAUTH"), (":hunter2@", "WRONGPASS")])
def test_a_missing_or_wrong_password_is_named(flavour, tmp_path, open_cache, caplog, login, code):
    with Server(flavour, tmp_path, "--requirepass", "right") as server:
        assert works(open_cache(server.url.replace("//", "//:right@")))
        assert not works(open_cache(server.url.replace("//", f"//{login}")))
    assert code in caplog.text
    assert "hunter2" not in caplog.text


def test_a_purge_that_may_not_delete_fails_loudly(own_server, open_cache):
    own_server("ACL", "SETUSER", "app", "on", ">secret", "~*", "+@all", "-unlink")
    cache = open_cache(own_server.url.replace("//", "//app:secret@"))
    assert works(cache)
    with pytest.raises(StoreError, match=r"after deleting 0.*NOPERM"):
        cache.purge(all=True)


def test_a_renewal_that_is_forbidden_is_logged_and_costs_no_hit(own_server, open_cache, caplog):
    own_server("ACL", "SETUSER", "app", "on", ">secret", "~*", "+@all", "-pexpire")
    cache = open_cache(own_server.url.replace("//", "//app:secret@"))
    assert works(cache)
    assert works(cache)
    assert re.search("could not renew.*NOPERM", caplog.text)
    assert own_server.admin.keys("kvhits:*") == []


def test_credentials_are_read_again_on_reconnect(flavour, tmp_path, open_cache):
    user, password = tmp_path / "username", tmp_path / "password"
    with Server(flavour, tmp_path) as server:
        cache = open_cache(f"{server.url}?username_file={user}&password_file={password}")
        assert not works(cache)
        for name, written in (("first", "{}\n"), ("second", "\ufeff{}\r\n"), ("third", "{}")):
            server("ACL", "SETUSER", name, "on", f">{name}'s secret", "~*", "+@all")
            user.write_text(written.format(name))
            password.write_text(written.format(f"{name}'s secret"))
            assert works(cache)
            assert name in {client["user"] for client in server.admin.client_list()}
            server("ACL", "DELUSER", name)


def test_a_password_that_arrives_late_is_used(tmp_path, open_cache):
    (password := tmp_path / "password").touch()
    with Server("redis", tmp_path, "--requirepass", "right") as server:
        cache = open_cache(f"{server.url}?password_file={password}")
        assert not works(cache)
        password.write_text("right")
        assert works(cache)


def test_a_unix_socket_and_a_url_with_a_newline_work(tmp_path_factory, ring):
    folder = tmp_path_factory.mktemp("s")
    with Server("redis", folder, "--unixsocket", folder / "s") as server:
        server.admin.ping()
        assert works(SealedCache.connect(f"unix://{folder}/s?timeout=30\n", ring, epoch=LONG_EPOCH))


@pytest.fixture
def authority(tmp_path):
    ca = trustme.CA()
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    return ca


def tls_settings(folder, authority, name="127.0.0.1", clients="yes"):
    authority.issue_cert(name).private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    files = ["--tls-cert-file", folder / "server.pem", "--tls-key-file", folder / "server.pem"]
    files += ["--tls-ca-cert-file", folder / "ca.pem", "--tls-auth-clients", clients]
    return [*files, "--tls-cluster", "yes", "--tls-replication", "yes"]


def tls_server(flavour, folder, authority, name, clients):
    return Server(flavour, folder, *tls_settings(folder, authority, name, clients), tls=folder)


def trust(folder):
    return f"ssl_ca_certs={folder}/ca.pem&ssl_certfile={folder}/server.pem"


def test_tls_checks_the_authority_and_the_name(flavour, tmp_path, authority, open_cache):
    with tls_server(flavour, tmp_path, authority, "localhost", clients="no") as server:
        trusting = f"{server.port}?ssl_ca_certs={tmp_path}/ca.pem"
        cache = open_cache(f"rediss://localhost:{trusting}")
        assert cache.put(ACME, TOKENS, bytes(range(256)) * 20_000)
        assert bytes(cache.get(ACME, TOKENS)) == bytes(range(256)) * 20_000
        server.stop()
        server.start()
        assert works(cache)
        with pytest.raises(StoreError, match=r"certificate is not for 127\.0\.0\.1;"):
            open_cache(f"rediss://127.0.0.1:{trusting}").purge(all=True)
        with pytest.raises(StoreError, match="CERTIFICATE_VERIFY_FAILED"):
            open_cache(f"rediss://localhost:{server.port}").purge(all=True)
        assert not works(open_cache(f"redis://localhost:{server.port}"))


def test_the_urls_authority_stands_in_place_of_the_systems(
    tmp_path, authority, open_cache, monkeypatch
):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
    with tls_server("redis", tmp_path, authority, "127.0.0.1", clients="no") as server:
        url = f"rediss://127.0.0.1:{server.port}"
        assert works(open_cache(url))
        assert not works(open_cache(f"{url}?ssl_ca_certs={tmp_path}/other.pem"))


def test_a_tls_cluster_that_announces_addresses_works_by_its_name_with_the_guides_acl(
    flavour, tmp_path, authority, open_cache, caplog
):
    settings = tls_settings(tmp_path, authority, "localhost")
    with cluster(flavour, tmp_path, *settings, tls=tmp_path) as shards:
        for shard in shards:
            add_the_guides_user(shard)
        assert {row[2][0] for row in shards[0]("CLUSTER", "SLOTS")} == {b"127.0.0.1"}
        cache = open_cache(f"rediss://kvseal:secret@localhost:{shards[0].port}?{trust(tmp_path)}")
        assert all(cache.put_blocks(ACME, range(99), [b"state"] * 99, block_size=1))
        assert all(shard.admin.dbsize() for shard in shards)
        assert cache.get_blocks(ACME, range(99), block_size=1) == [b"state"] * 99
        assert cache.purge(all=True) == 99
        assert not any(shard("ACL", "LOG") for shard in shards)
    assert not caplog.records


def test_an_announced_server_needs_a_trusted_certificate_for_its_address_or_the_urls_host(
    flavour, tmp_path, authority, open_cache
):
    def purge_when_the_primary_has(certificate):
        pem = f"{tmp_path}/primary-{next(serials)}.pem"
        certificate.private_key_and_cert_chain_pem.write_to_path(pem)
        primary("CONFIG", "SET", "tls-cert-file", pem, "tls-key-file", pem)
        return open_cache(url).purge(all=True)

    settings, serials = tls_settings(tmp_path, authority, "localhost"), itertools.count()
    with Server(flavour, tmp_path, *settings, tls=tmp_path) as primary:
        config = f"sentinel monitor cache 127.0.0.1 {primary.port} 1\n"
        with Server(flavour, tmp_path, "--sentinel", *settings, config=config, tls=tmp_path) as one:
            url = f"rediss+sentinel://localhost:{one.port}/cache?{trust(tmp_path)}"
            assert works(open_cache(url))
            assert purge_when_the_primary_has(authority.issue_cert("127.0.0.1")) == 1
            with pytest.raises(StoreError, match=r"is not for 127\.0\.0\.1 or localhost;"):
                purge_when_the_primary_has(authority.issue_cert("another.example"))
            with pytest.raises(StoreError, match="CERTIFICATE_VERIFY_FAILED"):
                purge_when_the_primary_has(trustme.CA().issue_cert("localhost"))


def test_a_client_certificate_is_sent_and_read_again(flavour, tmp_path, authority, open_cache):
    def issue(ca):
        certificate = ca.issue_cert("kvseal")
        certificate.cert_chain_pems[0].write_to_path(tmp_path / "tls.crt")
        certificate.private_key_pem.write_to_path(tmp_path / "tls.key")

    with tls_server(flavour, tmp_path, authority, "127.0.0.1", clients="yes") as server:
        url = f"rediss://127.0.0.1:{server.port}?ssl_ca_certs={tmp_path}/ca.pem"
        assert not works(open_cache(url))
        cache = open_cache(f"{url}&ssl_certfile={tmp_path}/tls.crt&ssl_keyfile={tmp_path}/tls.key")
        with pytest.raises(StoreError, match=r"cannot load the TLS files.*tls\.crt"):
            cache.purge(all=True)
        issue(trustme.CA())
        assert not works(cache)
        issue(authority)
        assert works(cache)

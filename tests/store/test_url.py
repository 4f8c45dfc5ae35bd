import pytest

from kvseal import ConfigError, SealedCache
from kvseal.store.connect import named_files
from kvseal.store.redis.url import OPTIONS, RedisUrl


@pytest.mark.parametrize(
    ("url", "seeds", "db", "login"),
    [
        ("redis://cache", [("cache", 6379)], 0, []),
        ("redis://cache:7000/", [("cache", 7000)], 0, []),
        ("REDIS://cache?db=2", [("cache", 6379)], 2, []),
        ("valkey://a:1,[::1]:2/3", [("a", 1), ("::1", 2)], 3, []),
        ("redis://:p%40ss%2F+@cache", [("cache", 6379)], 0, [b"p@ss/+"]),
        ("redis://app:p@ss:word@cache", [("cache", 6379)], 0, [b"app", b"p@ss:word"]),
        ("redis+sentinel://a,b:5/main/4", [("a", 26379), ("b", 5)], 4, []),
        ("unix://app:pw@/run/redis.sock?db=1", [("/run/redis.sock", None)], 1, [b"app", b"pw"]),
    ],
)
def test_a_url_gives_its_servers_database_and_login(url, seeds, db, login):
    parsed = RedisUrl.parse(url)
    assert (list(parsed.seeds), parsed.db, parsed.login.read()) == (seeds, db, login)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("", "must begin with redis://"),
        ("cache:6379", "must begin with redis://"),
        ("http://:hunter2@cache", "must begin with redis://"),
        ("redis://:hunter2/x@cache", "percent-encoded"),
        ("redis://:hunter2#x@cache", "percent-encoded"),
        ("redis://:hunter2\udcff@cache", "percent-encoded"),
        ("redis://:x?hunter2@cache", "unknown option;"),
        ("redis://:hunter2@", "host must be"),
        ("redis://:hunter2@cache:99999", "host must be"),
        ("redis://cache/hunter2", "database must be a number"),
        ("redis://cache/0?db=2", "gives its database twice"),
        ("redis://cache?pasword_file=hunter2", "unknown option pasword_file"),
        ("rediss://cache?ssl_cert_reqs=none", "unknown option ssl_cert_reqs"),
        ("redis://cache?ssl_ca_certs=/ca.pem", "no TLS"),
        ("rediss://cache?ssl_keyfile=/key.pem", "needs ssl_certfile"),
        ("redis://cache?sentinel_password=hunter2", "needs redis\\+sentinel"),
        ("redis://:hunter2@cache?password_file=/p", "both as a value and as a file"),
        ("redis://cache?timeout=0", "timeout must be"),
        ("redis://cache?timeout=nan", "timeout must be"),
        ("redis://cache?timeout=1&timeout=2", "exactly one value"),
        ("redis+sentinel://:hunter2@a", "names its service"),
        ("unix://relative.sock", "unix:///PATH"),
    ],
)
def test_a_wrong_url_is_explained_without_quoting_it(ring, url, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        SealedCache.connect(url, ring)
    assert "hunter2" not in str(refusal.value)


def test_a_parsed_url_hides_its_passwords():
    assert "hunter2" not in repr(
        RedisUrl.parse("redis+sentinel://:hunter2@a/main?sentinel_password=hunter2")
    )


def test_every_file_that_a_url_names_is_listed_and_nothing_else():
    options = sorted(name for name in OPTIONS if name.endswith(("file", "certs")))
    query = "&".join(f"{name}=/my%20files/{name}" for name in options)
    url = f"rediss+sentinel://a/main?{query}&sentinel_username=/not/a/file&db=1\n"
    assert sorted(map(str, named_files(url))) == [f"/my files/{name}" for name in options]


@pytest.mark.parametrize("url", ["redis://app:secret@cache", "memory://", "cache?password_file=/p"])
def test_other_urls_name_no_files(url):
    assert named_files(url) == []

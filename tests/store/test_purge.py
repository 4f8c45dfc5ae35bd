import itertools
import json
from dataclasses import replace

import pytest

from kvseal import ConfigError, SealedCache, StoreError
from kvseal.cli import main
from tests.store.rig import ACME, GLOBEX, LONG_EPOCH, TOKENS
from tests.support.processes import free_port

NEWER = replace(ACME, revision="sha256:abcd")
ALICE = replace(ACME, user="alice")
EVERYONE = (ACME, ALICE, NEWER, GLOBEX)


def fill(cache):
    for boundary in EVERYONE:
        assert cache.put(boundary, TOKENS, b"state")
    return cache


def left(cache):
    return [boundary for boundary in EVERYONE if cache.get(boundary, TOKENS)]


@pytest.mark.parametrize(
    ("target", "kept"),
    [
        ({"tenant": ACME.tenant}, [GLOBEX]),
        ({"revision": ACME.revision}, [NEWER]),
        ({"all": True}, []),
        ({"tenant": "nobody"}, list(EVERYONE)),
    ],
)
def test_a_purge_deletes_its_target_and_nothing_else(cache, backend, ring, raw, target, kept):
    neighbours = [
        fill(SealedCache(backend, ring, prefix=prefix, epoch=LONG_EPOCH))
        for prefix in ("glm2", "glm:sha256%3Aabc")
    ]
    raw.set("kv:glm:sha256%3Aabc:another-program", b"theirs")
    assert fill(cache).purge(**target) == len(EVERYONE) - len(kept)
    assert left(cache) == kept
    assert all(left(neighbour) == list(EVERYONE) for neighbour in neighbours)
    assert raw.get("kv:glm:sha256%3Aabc:another-program") == b"theirs"


def test_a_back_end_that_scans_too_widely_costs_no_other_entry(memory, ring, clock):
    cache, scan = fill(SealedCache(memory, ring, clock=clock)), memory.scan
    memory.scan = lambda start: scan("")
    assert cache.purge(revision=NEWER.revision) == 1


def test_a_purge_of_one_of_two_unrelated_servers_does_not_pass_for_both(
    server, own_server, open_cache
):
    assert open_cache(server.url).put(ACME, TOKENS, b"state")
    with pytest.raises(StoreError, match="not in a Cluster"):
        open_cache(f"{own_server.url},127.0.0.1:{server.port}").purge(all=True)


def test_patterns_and_separators_in_names_stay_text(cache, backend, ring):
    fill(cache)
    for text in ("*", "gl?", "[g]lm", "glm:*", "\\", "sha256", "sha256%3Aabc", "é \r\n\udc80"):
        odd = SealedCache(backend, ring, prefix=text, epoch=LONG_EPOCH)
        odd.put(replace(ACME, revision=text), TOKENS, b"odd")
        assert cache.purge(revision=text) == cache.purge(tenant=text) == 0
        assert odd.purge(revision=text) == 1
        assert odd.purge(all=True) == 0
    assert left(cache) == list(EVERYONE)


def test_a_tenants_purge_covers_every_generation_and_its_hit_counts(cache, backend, ring, raw):
    later = SealedCache(backend, ring.rotated(), prefix="glm", epoch=LONG_EPOCH, generation=5)
    assert left(fill(cache)) == left(fill(later)) == list(EVERYONE)
    assert cache.purge(tenant=ACME.tenant) == 6
    assert cache.top_tenants() == [(cache.tenant_label(GLOBEX.tenant), 2)]
    assert cache.purge(all=True) == 2
    assert raw.keys("") == []


def test_a_large_purge_uses_no_command_that_blocks_the_server(server, open_cache):
    cache = open_cache(server.url)
    cache.put_many(ACME, [([number], b"") for number in range(5000)])
    server.admin.config_resetstat()
    assert cache.purge(all=True) == 5000
    used = server.admin.info("commandstats")
    assert used["cmdstat_scan"]["calls"] > 5
    assert {name.removeprefix("cmdstat_") for name in used} <= {
        *("scan", "unlink", "hello", "role", "config|resetstat")
    }


@pytest.mark.parametrize("late_writes", [2, 100])
def test_a_purge_catches_late_writes_or_says_that_it_could_not(memory, ring, clock, late_writes):
    cache, delete = fill(SealedCache(memory, ring, clock=clock)), memory.delete
    late = list(range(late_writes))

    def delete_during_writes(keys):
        if late:
            cache.put(ACME, [late.pop()], b"late")
        return delete(keys)

    memory.delete = delete_during_writes
    if late_writes == 2:
        assert cache.purge(all=True) == len(EVERYONE) + 2
    else:
        with pytest.raises(StoreError, match="still being written"):
            cache.purge(all=True)


@pytest.mark.parametrize("failing", [0, len(EVERYONE) - 1])
def test_a_purge_stops_at_a_page_that_is_not_deleted_and_counts_those_before(
    memory, ring, clock, failing
):
    cache, scan, delete = fill(SealedCache(memory, ring, clock=clock)), memory.scan, memory.delete
    calls = itertools.count()
    memory.scan = lambda start: ([key] for page in scan(start) for key in page)
    memory.delete = lambda keys: 1 / 0 if next(calls) == failing else delete(keys)
    with pytest.raises(StoreError, match=f"after deleting {failing}: ZeroDivisionError"):
        cache.purge(all=True)


def test_a_purge_of_older_generations_finishes_while_newer_ones_are_written(memory, ring, clock):
    old, new = (fill(SealedCache(memory, ring, generation=n, clock=clock)) for n in (9, 10))
    scan, numbers = memory.scan, itertools.count()

    def scan_during_writes(start):
        new.put(ACME, [next(numbers)], b"new")
        return scan(start)

    memory.scan = scan_during_writes
    assert new.purge(all=True, before_generation=10) == len(EVERYONE)
    assert (left(old), left(new)) == ([], list(EVERYONE))


@pytest.mark.parametrize(
    "target",
    [
        *({}, {"all": "no"}, {"tenant": ""}, {"revision": ""}, {"tenant": "a", "all": True}),
        *({"all": True, "before_generation": wrong} for wrong in (0, "1", True)),
    ],
    ids=str,
)
def test_an_unclear_target_deletes_nothing(memory, ring, clock, target):
    cache = fill(SealedCache(memory, ring, clock=clock))
    with pytest.raises(ConfigError):
        cache.purge(**target)
    assert left(cache) == list(EVERYONE)


def test_the_command_purges_and_reports(server, open_cache, ring, tmp_path, capsys, monkeypatch):
    cache, report = fill(open_cache(server.url)), tmp_path / "report"
    ring.save(tmp_path / "ring")
    monkeypatch.setenv("KVSEAL_STORE_URL", f"{server.url}?timeout=30")
    purge = ["store", "purge", "--prefix", "glm"]

    assert main([*purge, "--tenant", GLOBEX.tenant, "--keyring", str(tmp_path / "ring")]) == 0
    assert capsys.readouterr().out == "deleted 1; none remain\n"
    assert main([*purge, "--revision", ACME.revision, "--json", "--report", str(report)]) == 0
    assert json.loads(capsys.readouterr().out) == json.loads(report.read_text()) == {"deleted": 2}
    assert left(cache) == [NEWER]
    assert main([*purge, "--all"]) == 0
    assert left(cache) == []


@pytest.mark.parametrize(
    ("target", "kept"),
    [
        (["--tenant-label", "{label}"], [GLOBEX]),
        (["--revision", ACME.revision], [NEWER]),
        (["--all"], []),
    ],
)
def test_the_command_purges_older_generations_with_no_keyring(
    server, open_cache, tmp_path, monkeypatch, target, kept
):
    old, new = (fill(open_cache(server.url, generation=number)) for number in (1, 2))
    monkeypatch.setenv("KVSEAL_STORE_URL", f"{server.url}?timeout=30")
    target = [word.format(label=old.tenant_label(ACME.tenant)) for word in target]
    purge = ["store", "purge", "--prefix", "glm", "--report", f"{tmp_path}/report"]
    assert main([*purge, *target, "--before-generation", "2"]) == 0
    assert json.loads((tmp_path / "report").read_text()) == {"deleted": len(EVERYONE) - len(kept)}
    assert (left(old), left(new)) == (kept, list(EVERYONE))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tenant-label", "acme", "--url", "redis://127.0.0.1:{port}"], "not its name"),
        (["--all", "--url", "redis://:hunter2@127.0.0.1:{port}"], "Connection refused"),
        (["--all", "--url", "nonsense"], "must begin with"),
        (["--all", "--url", "memory://"], "only from the process"),
        (["--all"], "KVSEAL_STORE_URL"),
        (["--tenant", "acme"], "needs --keyring"),
        (["--tenant", "acme", "--keyring", "/nonexistent"], "cannot read /nonexistent"),
    ],
)
def test_the_command_reports_a_failure(tmp_path, capsys, monkeypatch, arguments, message):
    monkeypatch.delenv("KVSEAL_STORE_URL", raising=False)
    arguments = [word.format(port=free_port()) for word in arguments]
    assert main(["store", "purge", "--prefix", "p", "--report", f"{tmp_path}/r", *arguments]) == 1
    error = json.loads((tmp_path / "r").read_text())["error"]
    assert message in error
    assert "hunter2" not in error
    assert capsys.readouterr() == ("", f"kvseal: {error}\n")

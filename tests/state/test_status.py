"""What an engine's status tells a purge: whose work it must wait for, and what was zeroed."""

from kvseal import Keyring
from kvseal.core.policy import TenantPolicy
from kvseal.engines.api.watch import Watch
from kvseal.state import ledger
from kvseal.state.report import Report
from tests.state.rig import Books, file_acks, salt, snapshot

ACME, ZEPHYR = salt("acme").tenant_label, salt("zephyr").tenant_label
BLOCKED, PURGED = TenantPolicy(blocked=True), TenantPolicy(generation=1)


def status(books):
    return Report(books.ledger, file_acks()).status()


def test_a_blocked_tenants_running_request_is_not_counted_against_anothers_purge():
    books = Books()
    books.start(salt("zephyr"), 1)
    books.start(salt("acme"), 2)
    books.ledger.follow(snapshot(tenants={"zephyr": BLOCKED, "acme": PURGED}))
    assert status(books)["staleHeldByTenant"] == {ZEPHYR: 1, ACME: 1}
    books.blocks.release({2: True})
    books.scrubbed()
    now = status(books)
    assert (now["staleHeld"], now["staleHeldByTenant"]) == (1, {ZEPHYR: 1})
    assert (now["blocksPurged"], now["blocksPurgedByTenant"]) == (1, {ACME: 1})


def test_a_save_in_flight_is_its_tenants_work():
    books = Books()
    owner = books.start(salt("acme"), 1).owner
    books.ledger.begin_save(owner)
    books.blocks.release({1: True})
    books.ledger.follow(snapshot(generation=1))
    assert status(books)["staleHeldByTenant"] == {ACME: 1}
    books.ledger.end_save(owner)
    assert status(books)["staleHeldByTenant"] == {}


def test_what_a_revoked_key_made_is_under_no_label_so_every_purge_waits_for_it():
    books = Books()
    books.start(salt("acme"), 1)
    books.cache(salt("acme"), 2)
    books.ledger.follow(snapshot(ring=Keyring.generate()))
    books.scrubbed()
    now = status(books)
    assert (now["staleHeld"], now["staleHeldByTenant"]) == (1, {})
    assert (now["blocksPurged"], now["blocksPurgedByTenant"]) == (1, {})


def test_purged_blocks_add_up_for_the_tenants_that_were_purged_last(monkeypatch):
    monkeypatch.setattr(ledger, "MAX_PURGED_TENANTS", 2)
    books = Books()
    for generation, tenant in enumerate(["acme", "globex", "acme", "zephyr"]):
        books.cache(salt(tenant, generation), 1)
        books.ledger.follow(snapshot(generation=generation + 1))
        books.scrubbed()
    now = status(books)
    assert (now["blocksPurged"], now["blocksPurgedByTenant"]) == (4, {ACME: 2, ZEPHYR: 1})


def test_an_engine_adds_up_the_counts_of_its_cores():
    watch = Watch(control=None, pod=None, verification=None)
    for tenant in ("acme", "acme", "zephyr"):
        books = Books()
        books.start(salt(tenant), 1)
        books.cache(salt(tenant), 2)
        books.ledger.follow(snapshot(generation=1))
        books.scrubbed()
        watch._cores.append(status(books))
    now = watch.status()
    assert now["staleHeldByTenant"] == now["blocksPurgedByTenant"] == {ACME: 2, ZEPHYR: 1}

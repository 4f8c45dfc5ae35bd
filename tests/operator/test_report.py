"""`kubectl kvseal report`: on a real cluster, and then on a simulated one."""

import base64
import json
import tempfile
from datetime import timedelta
from html.parser import HTMLParser

import pytest

from devcluster.client import CommandFailed
from devcluster.setup.cache import CHECKOUT
from kvseal.core.boundary import tenant_label
from kvseal.core.errors import KvsealError
from kvseal_operator.evidence import gather
from kvseal_operator.evidence.document import StoreScan
from kvseal_operator.main import JsonLines
from tests.operator.space import KEYS, SID, until

MARKUP = '<script>alert(1)</script><img src="http://127.0.0.1:9/x">'
PROBE = CHECKOUT / "tests" / "probe" / "result.json"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def chat(module_space):
    """A resource with a past."""
    space = module_space
    space.put_secret("store", {"url": "redis://default:hunter2@kv-store.default:6379"})
    space.deploy(**space.pins(), cache={"store": {"url": None, "secretName": "store"}})
    space.plugin("rotate", "chat", "--wait", "--reason", MARKUP)
    assert space.caches("zephyr")
    space.plugin("purge", "chat", "--tenant=zephyr", "--reason=their business", "--wait")
    space.plugin("cache", "off", "chat", "--tenant=zephyr", "--reason=their incident", "--wait")
    space.confirmed(disabledTenants=["zephyr"])
    space.plugin("cache", "on", "chat", "--tenant=zephyr", "--wait")
    assert all(space.caches(tenant) for tenant in ("acme", "acme", "zephyr"))
    return space


def report(space, *flags):
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        space.plugin("report", "chat", f"--to={file.name}", *flags)
        return json.load(file)


def gaps(made):
    return {gap["section"]: gap["why"] for gap in made["missing"]}


def test_a_whole_report_holds_the_evidence_as_text_and_no_secret(chat, tmp_path):
    files = (tmp_path / "report.html", tmp_path / "report.json")
    chat.plugin("report", "chat", f"--probe={PROBE}", *(f"--to={file}" for file in files))
    html, text = (file.read_text() for file in files)
    made, page, status, ring = json.loads(text), Page(html), chat.status, chat.ring()

    assert gaps(made) == {}
    assert made["provenance"][0]["weightsSha256"] == status["revision"]["weightsSha256"]
    assert made["keys"]["keyId"] == made["pods"][0]["keyId"] == ring.current.id
    assert made["pods"][0]["followsPolicy"]
    assert made["lifetimes"]["ttlSeconds"] == 600 >= made["store"]["longestTtlSeconds"] > 0
    assert made["store"]["revisions"] == {status["revision"]["id"]: 3}
    assert set(made["rejects"][0]["rejects"].values()) == {0}
    assert [event["event"] for event in made["history"]["switches"]] == ["CacheOff", "CacheOn"]
    for shown in (MARKUP, "their business", "their incident", status["revision"]["imageDigest"]):
        assert shown in page.text
    assert "script" not in page.tags
    assert [source[:19] for source in page.sources] == ["data:image/svg+xml;"]

    keys = [ring.identity, *(key.secret for key in ring.keys.values())]
    hidden = [*KEYS, *KEYS.values(), "hunter2", *(key.hex() for key in keys)]
    hidden += [base64.b64encode(key).decode() for key in keys]
    assert [word for word in hidden if word in html + text] == []
    until(lambda: not chat.list("Job"))


def test_one_tenants_report_says_nothing_of_another(chat):
    made = report(chat, "--tenant=acme")
    assert made["store"]["entries"] == 2
    assert [counts["pod"] for counts in made["rejects"]] == ["1"]
    assert len(made["history"]["rotations"]) == 1
    for theirs in (tenant_label(chat.ring(), "zephyr"), "their business", "their incident"):
        assert theirs not in json.dumps(made)


def test_what_a_reader_may_not_see_shows_as_missing(chat):
    chat.cluster.kubectl("create", "role", "auditor", "--verb=get", "--resource=sid")
    chat.cluster.kubectl("create", "rolebinding", "auditor", "--role=auditor", "--user=auditor")
    made = report(chat, "--as=auditor")
    assert gaps(made).keys() == {"lifetimes", "pods", "rejects", "store", "probe", "history"}
    assert all(made[section] is None for section in gaps(made))
    assert "forbidden" in gaps(made)["pods"]
    assert made["provenance"]


def test_an_engines_fault_stalls_the_resource_and_leads_the_report(chat):
    chat.ask(prompt="!fail")
    chat.poke()
    (pod,) = (pod["metadata"]["name"] for pod in chat.pods())
    assert f"pod {pod} is out of service: a planted" in chat.reaches("Stalled", "IsolationFault")
    until(lambda: not chat.status["readyReplicas"])
    assert "out of service: a planted" in report(chat, "--no-scan")["findings"][0]
    own = report(chat, "--no-scan", "--tenant=acme")
    assert "out of service" in own["findings"][0]
    assert "planted" not in json.dumps(own)


@pytest.fixture
def saved_log(tmp_path, caplog):
    """Saves the simulated operator's log so far, and returns the flag that names it."""

    def save():
        (tmp_path / "log").write_text("\n".join(map(JsonLines().format, caplog.records)))
        return f"--audit-log={tmp_path / 'log'}"

    return save


def test_a_tenants_report_holds_nothing_of_other_tenants_or_of_the_platform(
    simulated, saved_log, tmp_path
):
    site, adapters = simulated, {"ours": ["acme"], "public": ["*"], "their-adapter": ["zephyr"]}
    site.put_secret("vault-key", {"key": "k" * 32})
    listed = [{"name": n, "uri": "pvc://models/green", "tenants": t} for n, t in adapters.items()]
    listed[-1]["uri"] = "pvc://models/blue"
    site.apply(model={"adapters": listed}, keys={"secretName": "vault-key"})
    site.until(site.node.serving)
    site.edit(tenants={"zephyr": {"scope": "Session"}})
    site.run(3)
    site.edit(cache={"ttl": "7m"})
    site.plugin("rotate", "chat", "--reason=their key leaked", "--wait")
    site.plugin("cache", "off", "chat", "--tenant=zephyr", "--reason=their incident")
    site.run(3)
    site.purge("their-ticket", all=True)
    site.ended_purge(all=True)
    site.purge("named-after-them", tenant="acme")
    site.ended_purge(tenant="acme")
    probe = json.loads(PROBE.read_text()) | {"model": "their-adapter", "url": "http://inner.test"}
    (tmp_path / "probe").write_text(json.dumps(probe))

    def both_formats(*flags):
        files = (tmp_path / "report.html", tmp_path / "report.json")
        given = (saved_log(), "--no-scan", f"--probe={tmp_path / 'probe'}", *flags)
        site.plugin("report", "chat", *given, *(f"--to={file}" for file in files))
        html, text = (file.read_text() for file in files)
        plot = base64.b64decode(Page(html).sources[0].partition(",")[2]).decode()
        return html + plot + text, json.loads(text)

    status = site.status
    private = [
        *("their-adapter", status["revision"]["adapters"][-1]["weightsSha256"]),
        *(tenant_label(site.ring(), "zephyr"), "their incident", "their key", "their-ticket"),
        *("named-after-them", "kv-store", "pvc://", "localhost/", "vault-key", "inner.test"),
        *(site.pods()[0]["metadata"]["name"], status["cache"]["policy"], "--no-scan"),
    ]
    whole, _ = both_formats()
    assert [word for word in private if word not in whole] == []
    own, made = both_formats("--tenant=acme")
    assert [word for word in private if word in own] == []

    (revision,) = made["provenance"]
    assert [adapter["name"] for adapter in revision["adapters"]] == ["ours", "public"]
    assert revision["weightsSha256"] == status["revision"]["weightsSha256"]
    history = made["history"]
    assert [event["details"]["ttl"] for event in history["other"]] == [600, 420]
    assert ["entriesDeleted" in purge["details"] for purge in history["purges"]] == [False, True]
    assert (len(history["rotations"]), history["switches"]) == (1, [])


@pytest.mark.parametrize(("tenant", "doubted"), [("acme", False), ("Acme", True)])
def test_an_empty_report_for_a_misspelt_tenant_says_so(simulated, tenant, doubted):
    simulated.deploy()
    findings = report(simulated, f"--tenant={tenant}", "--no-scan")["findings"]
    assert ["misspelt" in finding for finding in findings] == [True] * doubted


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--audit-log=/nonexistent"], "/nonexistent: No such file"),
        ([f"--probe={__file__}"], "is not JSON"),
        ([f"--probe={PROBE}", f"--to={PROBE}"], "would overwrite"),
        (["--since=2026-02-01", "--until=2026-01-01"], "must be before"),
        (["--to=report.pdf"], "must end in"),
    ],
)
def test_bad_input_is_refused_with_its_cause(simulated, flags, cause):
    with pytest.raises(CommandFailed, match=cause):
        simulated.plugin("report", "chat", *flags)


def test_a_deleted_resource_is_reported_on_from_saved_lines(simulated, saved_log):
    simulated.deploy()
    simulated.delete(SID)
    simulated.until(lambda: not simulated.get(SID))
    made = report(simulated, saved_log(), "--since=2020-01-01")
    assert made["history"]["purges"][-1]["details"]["reason"] == "the resource was deleted"
    assert gaps(made)["store"] == "the resource no longer exists"
    assert "holds nothing from before" in gaps(made)["history"]


def test_a_resource_with_no_store_lacks_no_scan_once_its_last_store_is_purged(simulated):
    simulated.deploy()
    simulated.edit(cache={"store": None})
    simulated.until(lambda: not simulated.status["revision"].get("store"))
    assert "is leaving" in gaps(report(simulated))["store"]
    simulated.until(
        lambda: not simulated.status.get("retired") and not simulated.status.get("stable")
    )
    for made in (report(simulated), report(simulated, "--tenant=acme")):
        assert ("store" in gaps(made), list(made["notNeeded"])) == (False, ["store"])


def block(site, tenant="acme"):
    site.edit(tenants={tenant: {"blocked": True}})


def remove_key(site, tenant="acme"):
    site.put_secret(site.get(SID)["spec"]["identity"]["apiKeys"]["secretName"], {tenant: None})


def replace_keys(site):
    site.plugin("rotate", "chat", "--emergency", "--yes", "--reason=a leak")


def outcome_in_an_hour(site, **purge):
    """Skips most of the wait for a pod that never confirms."""
    site.run(10)
    site.now += timedelta(hours=1)
    return site.ended_purge(**purge)["outcome"]


def erasure(site, *flags, tenant="acme"):
    return report(site, f"--tenant={tenant}", "--no-scan", *flags)["erasure"]


@pytest.fixture
def site(simulated):
    simulated.deploy()
    assert simulated.caches("acme")
    return simulated


@pytest.mark.parametrize("leave", [block, remove_key])
def test_the_report_of_a_tenant_that_has_left_opens_with_the_verdict(site, leave, tmp_path):
    site.purge(tenant="acme")
    site.ended_purge(tenant="acme")
    assert erasure(site) is None
    leave(site)
    site.step()
    assert erasure(site)["verdict"].endswith("may not be gone: a purge has not ended yet.")
    site.run(2)
    assert not erasure(site)["gone"]
    ended = site.ended_purge(tenant="acme", reason="the tenant was removed or blocked")

    made = report(site, "--tenant=acme", "--no-scan", "--until=2020-01-01")
    assert (made["erasure"]["gone"], made["erasure"]["purgedAt"]) == (True, ended["completedAt"])
    assert ("probe" in gaps(made), made["findings"]) == (False, [])
    site.plugin("report", "chat", "--tenant=acme", "--no-scan", f"--to={tmp_path / 'page.html'}")
    after_the_title = (tmp_path / "page.html").read_text().partition("</h1>")[2]
    assert Page(after_the_title).text.startswith("This tenant's cached data is gone. A purge")
    assert erasure(site, tenant="zephyr") is report(site, "--no-scan")["erasure"] is None


def test_a_tenant_that_left_nothing_cached_gets_the_verdict_too(simulated):
    simulated.deploy(cache={"store": None})
    remove_key(simulated)
    assert simulated.ended_purge(tenant="acme")["outcome"] == "NothingMatched"
    made = report(simulated, "--tenant=acme")
    assert (made["erasure"]["gone"], "store" in gaps(made)) == (True, False)


def test_a_misspelt_name_that_was_blocked_and_purged_gets_no_verdict(site):
    block(site, "Acme")
    assert site.ended_purge(tenant="Acme")["outcome"] == "NothingMatched"
    made = report(site, "--tenant=Acme", "--no-scan")
    assert made["erasure"] is None
    assert "misspelt" in made["findings"][0]


def test_an_unverified_purge_proves_nothing_until_another_is_verified(site):
    site.node.serving()[0].scrubbing = False
    block(site)
    assert outcome_in_an_hour(site, tenant="acme") == "Unverified"
    assert "could not be verified" in erasure(site)["verdict"]
    site.node.serving()[0].scrubbing = True
    site.purge(all=True)
    ended = site.ended_purge(all=True)
    assert erasure(site)["purgedAt"] == ended["completedAt"]


def test_a_purge_by_name_does_not_make_up_for_the_one_after_an_emergency_rotation(site):
    site.node.serving()[0].scrubbing = False
    replace_keys(site)
    assert outcome_in_an_hour(site, all=True) == "Unverified"
    site.node.serving()[0].scrubbing = True
    block(site)
    assert site.ended_purge(tenant="acme")["outcome"] != "Unverified"
    assert "since the keyring was replaced" in erasure(site)["verdict"]


@pytest.mark.parametrize("entries", [0, 1])
def test_what_the_scan_finds_outweighs_a_verified_purge(site, monkeypatch, entries):
    def add_scan(evidence, *_):
        counts = {"longest_ttl_seconds": 1, "above_ttl": 0, "without_ttl": 0, "revisions": {}}
        evidence.store = StoreScan(entries=entries, **counts)

    monkeypatch.setattr(gather, "add_scan", add_scan)
    block(site)
    site.ended_purge(tenant="acme")
    verdict = report(site, "--tenant=acme")["erasure"]
    assert (verdict["gone"], "found none" in verdict["verdict"]) == (not entries, not entries)


def test_with_no_record_of_a_purge_or_no_right_to_look_nothing_is_proven(
    site, saved_log, monkeypatch
):
    def forbidden(*_):
        raise KvsealError("forbidden")

    block(site)
    site.ended_purge(tenant="acme")
    site.delete("CachePurge", site.list("CachePurge")[0]["metadata"]["name"])
    assert "no purge of it is on record" in erasure(site)["verdict"]
    assert erasure(site, saved_log())["gone"]
    monkeypatch.setattr(gather, "purges_of", forbidden)
    assert "could not be listed" in erasure(site, saved_log())["verdict"]


@pytest.mark.parametrize(("leave", "logged"), [(remove_key, True), (block, False)])
def test_a_tenants_purge_outlasts_an_emergency_rotation(site, saved_log, leave, logged):
    def made():
        return report(site, "--tenant=acme", "--no-scan", *[saved_log()] * logged)

    assert site.caches("zephyr")
    site.purge(tenant="zephyr")
    site.ended_purge(tenant="zephyr")
    leave(site)
    site.ended_purge(tenant="acme")
    before, theirs = made(), tenant_label(site.ring(), "zephyr")
    replace_keys(site)
    site.ended_purge(all=True)
    site.run(3)
    after = made()

    own, of_all = after["history"]["purges"]
    assert own["details"] == before["history"]["purges"][0]["details"] | {
        "tenant": after["tenantLabel"]
    }
    assert of_all["details"]["all"]
    assert (after["erasure"], after["findings"]) == (before["erasure"], [])
    assert after["erasure"]["gone"]
    assert "another label" not in json.dumps(after["missing"])
    assert theirs not in json.dumps(after)


def test_a_purges_name_that_is_used_again_brings_in_no_other_tenants_events(site, saved_log):
    assert all(site.caches("zephyr") for _ in range(2))
    site.purge("asked", tenant="zephyr")
    site.ended_purge(tenant="zephyr")
    earlier_lines = saved_log()
    site.delete("CachePurge", "asked")
    site.purge("asked", tenant="acme")
    site.ended_purge(tenant="acme")
    (own,) = report(site, "--tenant=acme", "--no-scan", earlier_lines)["history"]["purges"]
    assert own["details"]["entriesDeleted"] == 1

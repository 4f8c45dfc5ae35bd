"""A spec that pins every hash still gets its region and its hub commit."""

import pytest

from tests.operator.space import SID, merged, write_model

FIRST, SECOND = "1" * 40, "2" * 40


@pytest.fixture
def site(simulated):
    write_model(simulated.models / FIRST, "red")
    write_model(simulated.models / SECOND, "green")
    simulated.node.branch = FIRST
    return simulated


def pinned(site, uri, region=None):
    return merged(site.pins("red"), {"model": {"uri": uri}, "region": region})


@pytest.mark.parametrize(
    ("uri", "region", "commit", "run"),
    [
        ("hf://a/b", None, FIRST, ["engine-image", "model"]),
        ("hf://a/b", "lon1", FIRST, ["engine-image", "model"]),
        (f"hf://a/b@{FIRST}", None, FIRST, ["engine-image"]),
        (f"hf://a/b@{FIRST}", "lon1", FIRST, []),
        ("pvc://models/red", None, None, ["engine-image"]),
    ],
)
def test_a_job_finds_out_only_what_the_spec_leaves_open(site, uri, region, commit, run):
    revision = site.deploy(**pinned(site, uri, region))["revision"]
    assert (revision["region"], revision.get("commit")) == (region or "local", commit)
    assert site.node.jobs_run == run


def test_new_pods_serve_the_pinned_model_after_its_branch_has_moved(site):
    site.deploy(**pinned(site, "hf://a/b"))
    site.node.branch = SECOND
    site.edit(replicas=2, engine={"image": site.pins()["engine"]["image"].replace(":1@", ":2@")})
    assert site.ready()["revision"]["commit"] == FIRST
    assert [replica.model for replica in site.node.serving()] == ["red"] * 2


def test_a_region_that_leaves_the_spec_gives_way_to_the_nodes(site):
    site.deploy(**pinned(site, "pvc://models/red", "lon1"))
    site.edit(region=None)
    assert site.ready()["revision"]["region"] == "local"


def test_a_revision_that_was_stored_with_neither_is_kept_until_a_restart(site):
    site.deploy(**pinned(site, "hf://a/b"))
    lost = {"region": "none", "nodeRegion": None, "commit": None}
    site.server.replace(merged(site.get(SID), {"status": {"revision": lost}}))
    before = site.status["revision"], site.lifetimes()
    site.run(70)
    assert (site.ready()["revision"], site.lifetimes()) == before

    site.plugin("restart", "chat", "--wait")
    assert (site.status["revision"]["region"], site.status["revision"]["commit"]) == (
        "local",
        FIRST,
    )

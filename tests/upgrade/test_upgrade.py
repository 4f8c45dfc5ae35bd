"""From the last release to this checkout, by the manual's steps, with a real engine and store."""

import json

import pytest

from devcluster import images
from devcluster.client import OPERATOR_NAMESPACE
from devcluster.cluster import dev_cluster, registry_of
from devcluster.node.images import push
from devcluster.setup.released import RELEASED
from tests.e2e.tenants import new_prompt, saved, traffic, until, warmed
from tests.e2e.tiny import TinySteps
from tests.support.manual import blocks, scripts, shell

pytestmark = [pytest.mark.cluster, pytest.mark.wide, pytest.mark.timeout(1500)]
pytestmark += [pytest.mark.xdist_group("upgrade")]

UPGRADE, RESTART, ROLL_BACK = scripts("install.md")["Upgrade"].splitlines()
UPGRADE = UPGRADE.replace("NEW", images.KVSEAL.rpartition(":")[2])


@pytest.fixture(scope="module")
def steps():
    """The release's own chart, image and example."""
    source = RELEASED.ensure() / "source"
    repository, _, tag = images.RELEASED.rpartition(":")
    with dev_cluster() as cluster:
        push(registry_of(cluster), images.released_image())
        cluster.within(OPERATOR_NAMESPACE).helm(
            *("install", "kvseal", source / "charts" / "kvseal", "--create-namespace", "--wait"),
            *(f"--set=image.repository={repository}", f"--set-string=image.tag={tag}"),
        )
        steps = TinySteps(cluster, images.RELEASED, print)
        steps.upload_models()
        steps.apply_examples(source / "examples")
        steps.hold_epoch()
        steps.ready()
        yield steps


@pytest.fixture
def run(steps, tmp_path):
    return shell(steps.cluster, tmp_path)


def runtime_of(steps):
    return next(one["image"] for one in steps.pod()["spec"]["containers"] if one["name"] == "gate")


def test_the_charts_upgrade_restarts_no_pod_and_keeps_its_cache(steps, run):
    (acme, zephyr), before, revision = steps.tenants(), steps.lifetime(), steps.ready()["revision"]
    prompt = warmed(acme)
    with traffic(zephyr):
        run(UPGRADE)
        assert until(lambda: steps.ready().get("outdatedPods")) == [before[0]]
        assert before[0] in run("kubectl kvseal status chat")
    assert (steps.lifetime(), runtime_of(steps)) == (before, images.RELEASED)
    assert steps.ready()["revision"]["id"] == revision["id"]
    assert acme.ask(prompt).cached_tokens
    assert not steps.cluster.get("events", "--field-selector=reason=InvalidSpec")["items"]


def test_an_old_pod_obeys_the_new_operator(steps, run):
    (acme, _), before = steps.tenants(), steps.lifetime()
    prompt = warmed(acme)
    run("kubectl kvseal rotate chat --wait")
    assert acme.ask(prompt).cached_tokens
    run("kubectl kvseal cache off chat --reason drill --wait")
    assert not any(acme.ask(prompt).cached_tokens for _ in range(2))
    run("kubectl kvseal cache on chat --wait")
    prompt = warmed(acme)
    assert "Verified" in run("kubectl kvseal purge chat --tenant acme --reason drill --wait")
    assert not acme.ask(prompt).cached_tokens
    assert steps.lifetime() == before


def test_the_upgrade_can_be_taken_back_and_made_again(steps, run):
    (acme, zephyr), before = steps.tenants(), steps.lifetime()
    with traffic(zephyr):
        run(ROLL_BACK)
        until(lambda: not steps.ready().get("outdatedPods"))
        prompt = warmed(acme)
        run("kubectl kvseal rotate chat --wait")
        run(UPGRADE)
        until(lambda: steps.ready().get("outdatedPods"))
    assert steps.lifetime() == before
    assert acme.ask(prompt).cached_tokens


def test_a_restart_brings_the_new_runtime_and_purges_what_the_old_one_stored(steps, run):
    (acme, zephyr), old = steps.tenants(), steps.ready()["revision"]["id"]
    assert saved(steps, acme)
    with traffic(zephyr):
        run(RESTART)
        assert steps.purge_of(old)["status"]["outcome"] == "Verified"
    assert (runtime_of(steps), steps.ready().get("outdatedPods", [])) == (images.KVSEAL, [])
    assert not steps.entries(old)
    assert not zephyr.ask(warmed(acme)).cached_tokens


def test_the_new_pods_log_gives_each_tenants_bill(steps, run):
    _, bill = blocks("tenants.md")["What each tenant uses"]
    label = json.loads(run("kubectl kvseal tenants chat acme -o json"))[0]["label"]
    before = json.loads(run(bill))[label]
    asked = steps.tenants()[0].ask(new_prompt()).prompt_tokens
    until(lambda: json.loads(run(bill))[label] > before + asked)

"""What the engine reads from a mounted ConfigMap is part of the revision."""

import json

import pytest

from tests.operator.space import SID, manifest, merged

WHOLE = {"configMap": {"name": "templates"}}
ONE_ITEM = {"configMap": {"name": "templates", "items": [{"key": "chat", "path": "chat"}]}}


@pytest.fixture
def space(simulated):
    simulated.create("ConfigMap", "templates", data={"chat": "short", "other": "a"})
    return simulated


def mounting(source, **mount):
    return {
        "podTemplate": {"spec": {"volumes": [{"name": "extras", **source}]}},
        "engine": {"volumeMounts": [{"name": "extras", "mountPath": "/extras", **mount}]},
    }


def write(space, **data):
    space.patch("ConfigMap", "templates", {"data": data})


def read(space):
    """Each ready pod's revision, with the template that it started on."""
    return {(replica.revision, replica.mounted["chat"]) for replica in space.node.serving()}


def copies(space):
    return [one["metadata"]["name"] for one in space.list("ConfigMap") if one.get("immutable")]


@pytest.mark.parametrize(
    "spec",
    [
        mounting(WHOLE),
        mounting(ONE_ITEM),
        mounting(WHOLE, subPath="chat"),
        mounting({"projected": {"sources": [{"secret": {"name": "tenants"}}, WHOLE]}}),
    ],
)
def test_an_edit_is_a_rollout_that_ends_in_a_purge_and_leaves_one_copy(space, spec):
    old = space.deploy(replicas=2, **spec)["revision"]["id"]
    with space.traffic():
        write(space, chat="long")
        assert space.ended_purge(revision=old)["outcome"] == "Verified"
    assert read(space) == {(space.ready()["revision"]["id"], "long")}
    space.run(5)
    assert len(copies(space)) == 1


def test_a_pod_of_the_old_revision_starts_on_the_old_contents_after_an_edit(space):
    old = space.deploy(rollout={"canary": True}, **mounting(WHOLE))["revision"]["id"]
    write(space, chat="long")
    space.reaches("Reconciling", "CanaryHeld")
    for pod in space.pods():
        space.delete("Pod", pod["metadata"]["name"])
    space.edit(replicas=2)
    space.until(lambda: len(space.node.serving()) == 3)
    assert read(space) == {(old, "short"), (space.revision, "long")}

    write(space, chat="short")
    space.until(lambda: read(space) == {(old, "short")})


def test_pods_start_on_the_measured_contents_after_the_original_is_deleted(space):
    revision = space.deploy(**mounting(WHOLE))["revision"]["id"]
    space.delete("ConfigMap", "templates")
    space.reaches("Stalled", "NotFound")
    space.edit(replicas=2)
    space.until(lambda: len(space.node.serving()) == 2)
    assert read(space) == {(revision, "short")}


@pytest.mark.parametrize("spec", [mounting(ONE_ITEM), mounting(WHOLE, subPath="chat")])
def test_an_edit_of_what_the_engine_cannot_see_replaces_no_pod(space, spec):
    space.deploy(**spec)
    before = space.revision, space.lifetimes()
    write(space, other="b")
    space.patch("ConfigMap", "templates", {"metadata": {"labels": {"team": "search"}}})
    space.run(40)
    assert (space.revision, space.lifetimes()) == before


def test_another_key_behind_the_same_path_is_a_new_revision(space):
    first = space.deploy(**mounting(ONE_ITEM))["revision"]["id"]
    other = merged(ONE_ITEM, {"configMap": {"items": [{"key": "other", "path": "chat"}]}})
    second = space.deploy(**mounting(other))["revision"]["id"]
    assert (read(space), second != first) == ({(second, "a")}, True)


def test_another_digest_of_a_mounted_image_is_a_new_revision(space):
    images = [{"image": {"reference": f"files@sha256:{digit * 64}"}} for digit in "ab"]
    assert len({space.deploy(**mounting(image))["revision"]["id"] for image in images}) == 2


def test_an_optional_config_map_that_appears_is_a_rollout(space):
    old = space.deploy(**mounting({"configMap": {"name": "late", "optional": True}}))["revision"]
    space.create("ConfigMap", "late", data={"chat": "late"})
    space.ended_purge(revision=old["id"])
    assert read(space) == {(space.revision, "late")}
    (source,) = (v for v in space.pods()[0]["spec"]["volumes"] if v["name"] == "extras")
    assert "optional" not in source["configMap"]


def test_a_deleted_copy_is_made_again_and_a_strangers_is_never_mounted(space):
    space.deploy(**mounting(WHOLE))
    (name,) = copies(space)
    space.delete("ConfigMap", name)
    space.until(lambda: copies(space) == [name])

    write(space, chat="long")
    space.until(lambda: name not in copies(space))
    space.create("ConfigMap", name, data={"chat": "planted"})
    before = space.revision
    write(space, chat="short")
    assert name in space.reaches("Stalled", "NameTaken")
    space.run(30)
    assert read(space) == {(before, "long")}


def test_a_revision_that_was_stored_with_no_digest_keeps_its_pods_until_an_edit(space):
    old = space.deploy(**mounting(WHOLE))["revision"]["id"]
    space.server.replace(merged(space.get(SID), {"status": {"revision": {"configMaps": None}}}))
    before = space.lifetimes()
    space.run(40)
    assert (space.revision, space.lifetimes()) == (old, before)
    write(space, chat="long")
    space.ended_purge(revision=old)


def test_render_takes_another_config_map_for_a_new_revision(space, tmp_path):
    for name in ("old", "new"):
        spec = mounting({"configMap": {"name": name}})
        (tmp_path / name).write_text(json.dumps(manifest(**spec)))
    assert "a new revision" in space.plugin("render", tmp_path / "new", "--from", tmp_path / "old")

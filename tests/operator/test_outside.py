"""With the chart uninstalled: an operator outside the cluster, and none at all."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from devcluster import images
from devcluster.setup.cache import CHECKOUT, uv
from tests.operator.space import KEYS, until
from tests.support.processes import running

# The shared pods are deployed first, while there is an operator to do it.
pytestmark = pytest.mark.usefixtures("shared_space", "without_chart")


def operating(programs, space, log):
    command = [programs / "kvseal-operator", "--runtime-image", images.KVSEAL]
    env = {"KUBECONFIG": str(space.cluster.kubeconfig), "PATH": os.defpath}
    return running(["env", "-C", "/", *command, "--namespace", space.name], log, env)


def test_an_operator_outside_the_cluster_reaches_the_pods_and_keeps_to_its_namespace(
    live, space, tmp_path
):
    space.apply(replicas=0)
    with operating(Path(sys.executable).parent, live, tmp_path / "log"):
        for ttl in ("9m", None):
            live.edit(cache={"ttl": ttl})
            assert live.ready()["cache"]["confirmed"]
    assert "PolicyChanged" in (tmp_path / "log").read_text()
    assert space.status["observedGeneration"] == -1


def wheel(folder):
    uv("build", "--quiet", "--wheel", "--out-dir", folder)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """Of the files as they are now, committed or not."""
    shutil.copytree(CHECKOUT, folder, ignore=shutil.ignore_patterns(".[!g]*", ".git", "__py*"))
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-q", "--no-gpg-sign", "-m", "test"]):
        subprocess.run([*git, *command], check=True)
    return f"git+{folder.as_uri()}"


@pytest.mark.wide
@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_operator_installed_elsewhere_reconciles_the_example(space, tmp_path, source):
    venv = tmp_path / "venv"
    uv("venv", "--quiet", "--python", sys.executable, venv)
    uv("pip", "install", "--quiet", "--python", venv, source(tmp_path / "source"))
    example = yaml.safe_load((CHECKOUT / "examples" / "chat.yaml").read_text())
    # tests/e2e runs its pods, with a real model.
    example["spec"] |= {"replicas": 0, "model": {"uri": "pvc://models/red"}}
    example["spec"]["rollout"] = {"dryRun": False}  # which no stand-in for a model passes
    space.put_secret("chat-tenants", KEYS)
    space.cluster.apply(example)
    with operating(venv / "bin", space, tmp_path / "log"):
        revision = space.ready()["revision"]
    assert space.env()["KVSEAL_WEIGHTS_SHA256"] == revision["weightsSha256"]
    assert "RevisionCreated" in (tmp_path / "log").read_text()


def test_with_the_chart_uninstalled_pods_serve_and_the_switch_works(live, without_chart):
    """It comes last, because it installs the chart again."""
    revision = live.revision
    assert live.caches()
    live.plugin("cache", "off", "chat", "--reason=incident", "--wait", "--timeout=2m")
    assert not live.caches()
    assert live.status["cache"]["enabled"], "an operator was at work"

    without_chart.install_operator(images.KVSEAL)
    live.confirmed(enabled=False)
    assert not live.caches()
    assert live.revision == revision
    assert until(lambda: live.audit("CacheOff"))[0]["details"] == {"why": "incident"}
    live.plugin("cache", "on", "chat", "--wait")

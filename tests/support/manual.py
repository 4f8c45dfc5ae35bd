"""Running the manual's commands as they stand there, in a reader's shell."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from devcluster.setup.cache import CHECKOUT
from devcluster.setup.programs import program

FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def blocks(page, language="sh"):
    """A page's blocks of code, by the heading that they stand under. A bare name is in docs/."""
    found, heading = {}, None
    parts = re.findall(rf"^#+ ([^\n]+)|{FENCE.pattern}", _text(page), FENCE.flags)
    for title, kind, code in parts:
        heading = title or heading
        if kind == language:
            found.setdefault(heading, []).append(code)
    return found


def scripts(page):
    return {heading: "".join(codes) for heading, codes in blocks(page).items()}


def shell(cluster, folder, **variables):
    """A function that gives the output of a script, run in `folder` and on this cluster."""
    config = json.loads(cluster.kubeconfig.read_text())
    config["contexts"][0]["context"]["namespace"] = cluster.namespace
    (folder / "kubeconfig").write_text(json.dumps(config))
    for name in ("charts", "examples"):
        (folder / name).symlink_to(CHECKOUT / name)
    env = variables | {
        "KUBECONFIG": str(folder / "kubeconfig"),
        "PATH": f"{Path(sys.executable).parent}:{program('kubectl').parent}:{os.defpath}",
        "HOME": str(folder),
        # Or each test's kubectl would fetch the API server's whole schema again.
        "KUBECACHEDIR": str(cluster.kubeconfig.with_name("kubectl-cache")),
    }

    def run(script, **more):
        # Some would wait for half an hour, and hold up the report of a failure.
        command = ["timeout", "400", "bash", "-euo", "pipefail", "-c", script]
        done = subprocess.run(command, env=env | more, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def _text(page):
    return (CHECKOUT / "docs" / page).read_text()

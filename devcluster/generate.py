"""Writes the files that are generated from the code."""

from pathlib import Path

from devcluster.reference import reference
from devcluster.setup.cache import CHECKOUT
from kvseal_operator.api.crds import as_yaml, crds


def generated() -> dict[Path, str]:
    return {CHECKOUT / "docs" / "resources.md": reference()} | {
        CHECKOUT / folder / f"{crd['spec']['names']['plural']}.yaml": as_yaml(crd)
        for folder in ("crds", "charts/kvseal/definitions")
        for crd in crds()
    }


if __name__ == "__main__":
    for path, text in generated().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)

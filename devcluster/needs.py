"""Which of the cache's parts each command needs."""

from devcluster.setup.cache import Part
from devcluster.setup.engine import TORCH_WHEEL
from devcluster.setup.models import MODELS
from devcluster.setup.parts import parts_for


def needed_for(purpose: str) -> list[Part]:
    if purpose == "unit":
        return [TORCH_WHEEL]
    parts = parts_for("test" if purpose == "test" else "demo")
    return [part for part in parts if part is not MODELS or purpose == "demo"]

"""Which of the cache's parts each command needs."""

from devcluster.setup.cache import Part
from devcluster.setup.engine import TORCH_WHEEL
from devcluster.setup.models import MODELS
from devcluster.setup.parts import parts_for


def needed_for(purpose: str) -> list[Part]:
    if purpose == "unit":
        return [TORCH_WHEEL]
    if purpose == "cluster":
        return [part for part in parts_for("demo") if part is not MODELS]
    return parts_for(purpose)

"""Which parts the demo and the tests need."""

from devcluster.setup.cache import Part
from devcluster.setup.engine import ENGINE, TORCH_WHEEL, chosen_engine
from devcluster.setup.litellm import LITELLM
from devcluster.setup.makers import MAKERS
from devcluster.setup.models import MODELS
from devcluster.setup.programs import PROGRAMS, S3, VALKEY
from devcluster.setup.prometheus import PROMETHEUS
from devcluster.setup.sglang import SGLANG, chosen_sglang
from devcluster.setup.web import NODE


def parts_for(purpose: str) -> list[Part]:
    demo = [PROGRAMS, MODELS, *([] if chosen_engine() else [TORCH_WHEEL, ENGINE])]
    sglang = [] if chosen_sglang() else [SGLANG]
    test = [TORCH_WHEEL, PROMETHEUS, *sglang, VALKEY, S3, NODE, MAKERS, LITELLM]
    more = {"demo": [], "test": test}
    return list(dict.fromkeys([*demo, *more[purpose]]))

"""The engines that kvseal can protect."""

from kvseal.engines.sglang.settings import SGLANG
from kvseal.engines.vllm.settings import VLLM

BY_NAME = {kind.name: kind for kind in (VLLM, SGLANG)}
BY_PACKAGE = {kind.package: kind for kind in BY_NAME.values()}

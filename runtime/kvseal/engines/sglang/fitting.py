"""Has SGLang work out its settings, with the launcher's flags fitted to the model and kernels."""

from collections.abc import Sequence
from typing import Any

from sglang.srt.arg_groups.model_override_base import attention_backends_of, resolving_view
from sglang.srt.server_args import prepare_server_args

from kvseal.engines.sglang.flags import ONE_POOL, PAGE_SIZE, STORE_ARGS
from kvseal.engines.sglang.settings import WINDOW_KERNELS


def resolve(args: Sequence[str]) -> Any:
    """`args` is the launcher's command line. A record can be worked out only once."""
    settings = prepare_server_args(list(args))
    try:
        settings.resolve_once()
    except ValueError:
        # Most kernels verify a tree of guesses only in pages of one token, SGLang's own default.
        if args[0] == PAGE_SIZE and (resolving_view(settings).speculative_eagle_topk or 1) > 1:
            return resolve(args[1:])
        if not _has_unusable_store(settings):
            raise
    if _has_unusable_store(settings):
        return resolve([arg for arg in args if arg not in STORE_ARGS])
    kernels = set(attention_backends_of(resolving_view(settings)))
    return settings if ONE_POOL in args or kernels <= WINDOW_KERNELS else resolve([*args, ONE_POOL])


def _has_unusable_store(settings: Any) -> bool:
    """SGLang turns its radix cache off for some models and kernels."""
    view = resolving_view(settings)
    return bool(view.enable_hierarchical_cache and view.disable_radix_cache)

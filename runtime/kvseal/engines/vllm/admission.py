"""Checks a salt in the body, and again in what vLLM made of the body: a route may drop it."""

import weakref
from typing import Any

from vllm.exceptions import VLLMValidationError

from kvseal.engines.api import admission
from kvseal.engines.api.admission import BAD_SALT, App, is_valid, was_admitted
from kvseal.engines.api.watch import Watch
from kvseal.engines.vllm.patches import API_SERVER

# A client can set these to anything, and vLLM reads them unguarded.
TRANSFER_ARGS = {"kv_transfer_params", "ec_transfer_params"}

_guarded: weakref.WeakKeyDictionary[Any, Watch] = weakref.WeakKeyDictionary()


def guard(engine: Any, watch: Watch) -> None:
    """Guard the engine's inputs. Until this is called, the middleware lets nothing through."""
    pod = watch.pod

    def checked(request: Any) -> Any:
        if not (was_admitted(request.cache_salt) or is_valid(request.cache_salt, pod)):
            raise VLLMValidationError(BAD_SALT, parameter="cache_salt")
        if (params := request.sampling_params) and params.extra_args:
            extra = params.extra_args.items()
            params.extra_args = {name: value for name, value in extra if name not in TRANSFER_ARGS}
        return request

    def process_checked(process: Any, *args: Any, **kwargs: Any) -> Any:
        return checked(process(*args, **kwargs))

    async def process_async_checked(process: Any, *args: Any, **kwargs: Any) -> Any:
        return checked(await process(*args, **kwargs))

    API_SERVER.wrap(engine.input_processor, "process_inputs", process_checked)
    API_SERVER.wrap(engine.input_processor, "process_inputs_async", process_async_checked)
    _guarded[engine] = watch


class Admission(admission.Admission):
    def __init__(self, app: App) -> None:
        super().__init__(app, lambda scope: _guarded.get(scope["app"].state.engine_client))

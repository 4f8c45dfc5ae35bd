"""How a request's end travels between vLLM's core and its API process."""

from collections.abc import Iterable
from typing import Any

from vllm import outputs
from vllm.v1.engine import EngineCoreOutput, FinishReason

# vLLM passes over an id that it does not know, so one can carry a note.
_STOPPED = "kvseal-stopped:"


def error_output(request: Any) -> EngineCoreOutput:
    output = EngineCoreOutput(request.request_id, [], finish_reason=FinishReason.ERROR)
    # A pooling request that just ends in an error takes the API process down with it.
    if request.pooling_params is not None:
        if hasattr(output, "error"):
            output.error = outputs.RequestError("kvseal_stopped", "kvseal stopped the request")
        else:
            # Before 0.35, this is the one error that such a request may have.
            output.mm_cache_miss_hashes = ["kvseal"]
    return output


def note_stop_strings(process: Any, *args: Any, **kwargs: Any) -> Any:
    """Mark the requests that a stop string ended. The core would zero them as aborted."""
    processed = process(*args, **kwargs)
    processed.reqs_to_abort.extend([_STOPPED + one for one in processed.reqs_to_abort])
    return processed


def stopped_by_text(request_ids: Iterable[str]) -> set[str]:
    return {one.removeprefix(_STOPPED) for one in request_ids if one.startswith(_STOPPED)}

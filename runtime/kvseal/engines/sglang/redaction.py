"""Keeps requests' text out of SGLang's log."""

from sglang.srt.managers.req import Req

from kvseal.engines.launch.logs import Redaction
from kvseal.engines.sglang.patches import LOG

REDACTION = Redaction(
    quoting_loggers=(
        *("sglang.srt.entrypoints.openai", "sglang.srt.entrypoints.anthropic"),
        *("sglang.srt.function_call", "sglang.srt.parser", "sglang.srt.constrained"),
        *("asyncio", "transformers", "mistral_common", "xgrammar"),
    ),
    quoting_functions=(
        *("serve_generate_request", "stream_results", "set_finish_with_abort"),
        *("_apply_prefill_grammar", "_accept_grammar_tokens", "_generate_token_bitmask"),
    ),
)


def install() -> None:
    REDACTION.install()
    LOG.replace(Req, "__repr__", lambda request: f"Req(rid={request.rid})")

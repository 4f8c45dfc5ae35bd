"""What vLLM's real parsers and templates log of a request, without the redaction and with it."""

import contextlib
import dataclasses
import io
import logging
import os
import pathlib
import re
from unittest import mock

import pytest
import vllm
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.logging_utils import NewLineFormatter
from vllm.logging_utils.dump_input import dump_engine_exception
from vllm.sampling_params import SamplingParams
from vllm.tokenizers import get_tokenizer
from vllm.tool_parsers.pythonic_tool_parser import PythonicToolParser
from vllm.v1.core.sched.output import NewRequestData

from kvseal.engines.launch.logs import WITHHELD
from kvseal.engines.vllm.redaction import REDACTION
from tests.support.redaction import undone

SECRET = "Zq"


def parse(parser, output):
    request = ChatCompletionRequest(messages=[{"role": "user", "content": "Hi"}])
    parser(get_tokenizer(os.environ["MODEL"])).extract_tool_calls(output, request)


def dump_a_batch():
    fields = dict.fromkeys((field.name for field in dataclasses.fields(NewRequestData)), ())
    fields |= {"sampling_params": SamplingParams(stop=[SECRET]), "prompt_embeds": None}
    dump_engine_exception(None, [NewRequestData(**fields)], None)


QUOTING = {
    "an argument": lambda: parse(PythonicToolParser, f"[pay(to={SECRET})]"),
    "a traceback": lambda: parse(PythonicToolParser, f"[pay(to={SECRET} ?)]"),
    "a crash's dump": dump_a_batch,
}


@contextlib.contextmanager
def vllms_log():
    """As its own formatter writes it."""
    handler = logging.StreamHandler(text := io.StringIO())
    handler.setFormatter(NewLineFormatter("%(message)s"))
    with mock.patch.object(logging.getLogger("vllm"), "handlers", [handler]):
        yield text


@pytest.mark.parametrize("case", QUOTING)
def test_stock_vllm_logs_a_requests_text_and_with_kvseal_only_the_place(case):
    with undone():
        with vllms_log() as stock:
            QUOTING[case]()
        REDACTION.install()
        with vllms_log() as redacted:
            QUOTING[case]()
    assert SECRET in stock.getvalue()
    assert WITHHELD in redacted.getvalue()
    assert SECRET not in redacted.getvalue()


def test_the_functions_that_say_why_vllm_stops_are_still_there():
    folder = pathlib.Path(vllm.__file__).parent / "v1/engine"
    source = "".join(file.read_text() for file in folder.glob("*.py"))
    assert set(REDACTION.spared_functions) <= set(re.findall(r"def (\w+)", source))

"""Requests in the shapes that real clients send, and what a stock engine answers to each.

tests/vllm/test_clients.py and tests/sglang/test_clients.py hold a stock engine to these statuses.
`OfficialClients` holds the gate to the same ones, but where a case names the promise that forbids.
Prompts are short and answers capped, for the tiny model's sake.
"""

import contextlib
import json
import re
from dataclasses import dataclass, field

import pytest

from tests.gate.engines import MODEL
from tests.gate.rig import CHAT, COMPLETIONS, MESSAGES, RESPONSES

BOTH, VLLM, SGLANG = ("vllm", "sglang"), ("vllm",), ("sglang",)


@dataclass(frozen=True)
class Case:
    client: str
    path: str
    body: dict | None
    """None for a GET."""
    headers: dict = field(default_factory=dict)
    engines: tuple = BOTH
    stock: int = 200
    refused_for: str | None = None
    """The promise for which the gate refuses it, as the threat model numbers them, and why."""

    def ask(self, connection, key):
        """The reply's status and text. A stream that ends in an error has no status."""
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        data = None if self.body is None else json.dumps(self.body)
        with contextlib.closing(connection):
            connection.request("POST" if data else "GET", self.path, data, headers | self.headers)
            reply = connection.getresponse()
            text = reply.read().decode()
        broken = reply.status == 200 and re.search(r'"error": ?\{', text)
        return None if broken else reply.status, text


def on(engine):
    return [pytest.param(case, id=case.client) for case in CORPUS if engine in case.engines]


def user(content, **more):
    return {"role": "user", "content": content, **more}


def text(words, kind="text", **more):
    return [{"type": kind, "text": words, **more}]


def chat(*messages, **more):
    return {"model": MODEL, "messages": messages or [user("Hi")], "max_tokens": 1, **more}


def completion(**more):
    return {"model": MODEL, "prompt": "Hi", "max_tokens": 1, **more}


def response(**more):
    return {"model": MODEL, "input": "Hi", "max_output_tokens": 1, "store": False, **more}


STREAM = {"stream": True, "stream_options": {"include_usage": True}}
PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
READ = {"name": "read", "description": "Reads a file.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": READ}]
CALL = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": '{"path":"a"}'}}
RESULT = {"role": "tool", "tool_call_id": "c1", "content": "ok"}
EPHEMERAL = {"cache_control": {"type": "ephemeral"}}

CODEX_TOOL = {"type": "function", **READ, "strict": False}
CODEX_TURN = {"type": "message", **user(text("Hi", "input_text"))}
CODEX = response(
    instructions="Code.",
    input=[CODEX_TURN | {"role": "developer"}, CODEX_TURN],
    tools=[CODEX_TOOL, {"type": "web_search", "external_web_access": False}],
    tool_choice="auto",
    parallel_tool_calls=False,
    reasoning=None,
    stream=True,
    include=["reasoning.encrypted_content"],
    prompt_cache_key="0199a213-81c0-7800-8aa1-bbab2a035a53",
    text={"verbosity": "medium"},
    client_metadata={"x-codex-installation-id": "7"},
)
CODEX_HISTORY = [
    CODEX_TURN,
    {
        "type": "reasoning",
        "summary": text("So.", "summary_text"),
        "content": None,
        "encrypted_content": None,
    },
    {"type": "message", "role": "assistant", "content": text("Ok", "output_text")},
    {"type": "function_call", "call_id": "c1", **CALL["function"]},
    {"type": "function_call_output", "call_id": "c1", "output": "ok"},
]
CODEX_MORE_TOOLS = [
    CODEX_TOOL,
    {"type": "namespace", "name": "docs", "description": "Docs.", "tools": [CODEX_TOOL]},
    {"type": "local_shell"},
    {"type": "image_generation", "output_format": "png"},
]

ANTHROPIC = {"Anthropic-Version": "2023-06-01", "Anthropic-Beta": "context-management-2025-06-27"}
CLAUDE_CODE_TOOL = {"name": "read", "input_schema": PARAMETERS, "eager_input_streaming": True}
CLAUDE_CODE = chat(
    user(text("Hi", **EPHEMERAL)),
    system=text("x-anthropic-billing-header: cc_version=2.1;") + text("Code.", **EPHEMERAL),
    tools=[CLAUDE_CODE_TOOL],
    metadata={"user_id": "user_1_account_2_session_3"},
    context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    output_config={"effort": "high"},
    stream=True,
)
CLAUDE_CODE_HISTORY = [
    user("Hi"),
    {
        "role": "assistant",
        "content": [
            *text("Ok", citations=None),
            {"type": "tool_use", "id": "c1", "name": "read", "input": {"path": "a"}},
        ],
    },
    user([{"type": "tool_result", "tool_use_id": "c1", "content": text("ok"), **EPHEMERAL}]),
    {"role": "system", "content": text("Note."), "output_config": {"effort": "high"}},
]
ANTHROPIC_SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
SEARCH_RESULT = {"type": "search_result", "source": "wiki", "title": "A", "content": text("b")}
FOUND = {"type": "tool_result", "tool_use_id": "c1", "content": [SEARCH_RESULT]}
PDF = {
    "type": "document",
    "source": {"type": "base64", "media_type": "application/pdf", "data": ""},
}

SERVED = [
    Case("Codex", RESPONSES, CODEX, {"Originator": "codex_cli_rs", "Session_id": "7"}),
    Case("Codex, after a tool's call", RESPONSES, CODEX | {"input": CODEX_HISTORY}),
    Case("Codex, with more tools", RESPONSES, CODEX | {"tools": CODEX_MORE_TOOLS}),
    Case("Codex, with a field of its own", RESPONSES, CODEX | {"request_country": "GB"}),
    Case("Responses, with web search alone", RESPONSES, response(tools=[{"type": "web_search"}])),
    Case("Claude Code", f"{MESSAGES}?beta=true", CLAUDE_CODE, ANTHROPIC),
    Case("Claude Code, with two keys", MESSAGES, CLAUDE_CODE, {"X-Api-Key": "sk-ant-unrelated"}),
    Case("Claude Code, after a call", MESSAGES, CLAUDE_CODE | {"messages": CLAUDE_CODE_HISTORY}),
    Case(
        "Claude Code, counting",
        f"{MESSAGES}/count_tokens?beta=true",
        {"model": MODEL, "messages": [user("Hi")], "tools": [CLAUDE_CODE_TOOL]},
        ANTHROPIC,
    ),
    Case(
        "Anthropic's SDK, with web search alone",
        MESSAGES,
        chat(tools=[ANTHROPIC_SEARCH], tool_choice={"type": "auto"}),
        engines=SGLANG,
    ),
    Case(
        "Anthropic's SDK, with search results",
        MESSAGES,
        chat(*CLAUDE_CODE_HISTORY[:2], user([FOUND, SEARCH_RESULT])),
        engines=SGLANG,
    ),
    Case(
        "Claude Code, after reading a PDF",
        MESSAGES,
        chat(*CLAUDE_CODE_HISTORY[:2], user([FOUND | {"content": [PDF, SEARCH_RESULT]}])),
        engines=VLLM,
    ),
    Case(
        "A client that gives every tool a type",
        MESSAGES,
        chat(tools=[CLAUDE_CODE_TOOL | {"type": "function"}]),
        engines=VLLM,
    ),
    Case(
        "A client that writes out its defaults",
        CHAT,
        chat(n=1.0, mm_processor_kwargs={}, media_io_kwargs={}),
    ),
    Case("A chat page that names its conversation", CHAT, chat(conversation_id="7", chat_id="7")),
    Case("CodeCompanion", CHAT, chat(user("Hi", id=7, opts={"visible": False}), **STREAM)),
    Case(
        "LiteLLM, sending a reply back",
        CHAT,
        chat(
            user("Hi"),
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [CALL | {"index": 0}],
                "function_call": None,
                "images": [],
                "thinking_blocks": [],
                "provider_specific_fields": {"refusal": None},
            },
            RESULT | {"name": "read"},
            tools=TOOLS,
            extra_body={},
        ),
    ),
    Case(
        "Vercel's AI SDK, with provider options",
        CHAT,
        chat(
            user(text("Hi", imageDetail="low"), sentiment="calm"),
            {"role": "assistant", "content": "", "tool_calls": [CALL | {"extra_content": {}}]},
            RESULT,
            tools=TOOLS,
            tool_choice="auto",
            reasoningSummary="auto",
            **STREAM,
        ),
    ),
    Case(
        "OpenAI's SDK, with OpenAI's own settings",
        CHAT,
        chat(
            user="ada",
            store=True,
            metadata={"run": "7"},
            service_tier="auto",
            verbosity="low",
            modalities=["text", "audio"],
            audio={"voice": "alloy", "format": "wav"},
            web_search_options={},
            prediction={"type": "content", "content": "Hi"},
        ),
    ),
    Case(
        "A client with other servers' settings",
        CHAT,
        chat(cache_prompt=True, keep_alive="5m", options={"num_ctx": 8}, usage={"include": True}),
    ),
    Case("A client of an older vLLM", COMPLETIONS, completion(guided_choice=["a"], best_of=1)),
    Case(
        "A model card's example",
        CHAT,
        chat(chat_template_kwargs={"enable_thinking": True, "force_nonempty_content": True}),
    ),
    Case(
        "vllm bench serve",
        COMPLETIONS,
        completion(repetition_penalty=1.0, logprobs=None, ignore_eos=True, **STREAM),
        {"X-Request-Id": "bench-1"},
    ),
    Case(
        "SGLang's benchmark",
        "/generate",
        {
            "text": "Hi",
            "sampling_params": {"temperature": 0.0, "max_new_tokens": 1, "ignore_eos": True},
            "stream": True,
            "lora_path": None,
            "return_logprob": False,
            "return_routed_experts": False,
            "logprob_start_len": -1,
        },
        engines=SGLANG,
    ),
    Case("A tokenizer's client", "/tokenize", {"model": MODEL, "prompt": "Hi", "content": "Hi"}),
    Case("A load generator", "/health", None),
    Case("A chat page", "/v1/models", None),
    Case("A client with a bug", CHAT, chat(max_tokens="many"), stock=400),
]

REFUSED = [
    Case(
        "A client that names its request",
        COMPLETIONS,
        completion(request_id="mine", rid="mine"),
        refused_for="P1: the engine shares ids among tenants",
    ),
    Case(
        "A client that names its session",
        CHAT,
        chat(session_id="mine"),
        refused_for="P1: the engine shares sessions among tenants",
    ),
    Case(
        "A client with an empty cache key",
        CHAT,
        chat(prompt_cache_key=""),
        refused_for="P1: its boundary would be wider than it meant",
    ),
    Case(
        "A router of prefill and decode",
        CHAT,
        chat(kv_transfer_params={"do_remote_decode": False}),
        engines=VLLM,
        refused_for="P1: state would move past its boundary",
    ),
    Case(
        "A client that keys the cache itself",
        CHAT,
        chat(extra_key="mine"),
        engines=SGLANG,
        refused_for="P2: a client would choose its boundary",
    ),
    Case(
        "A client that sets the tokenizer",
        CHAT,
        chat(chat_template_kwargs={"padding": "max_length", "max_length": 8}),
        refused_for="P8: padding can fill the engine's memory",
    ),
    Case(
        "A client that asks to go first",
        CHAT,
        chat(priority=-1),
        refused_for="P10: one tenant could starve the others",
    ),
]

CORPUS = SERVED + REFUSED

import json

import pytest

from tests.conformance import grammars
from tests.conformance.grammars import chat, completion, ebnf_of, pattern_of, tag, tools


def generate(**sampling):
    return "/generate", {"text": "hi", "sampling_params": {"max_new_tokens": 2, **sampling}}


def batch(schema):
    each = [{"max_new_tokens": 2}, {"max_new_tokens": 2, "regex": pattern_of(schema)}]
    return "/generate", {"text": ["hi", "ho"], "sampling_params": each}


WAYS = grammars.WAYS | {
    "tools": lambda schema: chat(**tools(schema)),
    "regex": lambda schema: completion(regex=pattern_of(schema)),
    "EBNF": lambda schema: chat(ebnf=ebnf_of(schema)),
    "Lark": lambda schema: generate(ebnf=f"start: /{pattern_of(schema)}/"),
    "generate": lambda schema: generate(json_schema=json.dumps(schema)),
    "tag as text": lambda schema: generate(structural_tag=json.dumps(tag(schema))),
    "batch": batch,
}


@pytest.fixture(params=WAYS)
def way(request):
    return WAYS[request.param]


class TestGrammars(grammars.Grammars):
    def test_an_agents_many_tools_are_served_and_still_checked(self, engine, salt):
        optional = {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None}
        schema = {"type": "object", "properties": {f"p{n}": optional for n in range(12)}}

        def offering(*schemas):
            functions = ({"name": f"f{n}", "parameters": one} for n, one in enumerate(schemas))
            offered = [{"type": "function", "function": one} for one in functions]
            return chat(tools=offered, tool_choice="none")

        status, text = grammars.send(engine, salt, offering(*[schema] * 160))
        assert status == 200, text
        status, text = grammars.send(engine, salt, offering(schema, {"required": 7}))
        assert (status, "invalid 'parameters' schema" in text) == (400, True)

import json

import pytest

from tests.conformance import grammars
from tests.conformance.grammars import chat, completion, ebnf_of, pattern_of, send, tag


def structured(**fields):
    return completion(structured_outputs=fields)


WAYS = grammars.WAYS | {
    "json": lambda schema: structured(json=json.dumps(schema)),
    "regex": lambda schema: structured(regex=pattern_of(schema)),
    "EBNF": lambda schema: structured(grammar=ebnf_of(schema)),
    "Lark": lambda schema: structured(grammar=f"start: /{pattern_of(schema)}/"),
    "tag as text": lambda schema: structured(structural_tag=json.dumps(tag(schema))),
}


@pytest.fixture(params=WAYS)
def way(request):
    return WAYS[request.param]


class TestGrammars(grammars.Grammars):
    def test_each_grammar_is_compiled_by_the_library_in_which_it_was_tried(self, engine, salt):
        """xgrammar has no `multipleOf`, and vLLM 0.32 would keep to the library it used first."""

        def answer(**wanted):
            status, text = send(engine, salt, chat(structured_outputs=wanted, max_tokens=9))
            assert status == 200, text
            return json.loads(text)["choices"][0]["message"]["content"]

        assert answer(choice=["yes", "no"]) in ("yes", "no")
        assert (
            int(answer(json={"type": "integer", "multipleOf": 7, "minimum": 1, "maximum": 9})) == 7
        )

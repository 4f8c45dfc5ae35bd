import ast
import json

import pytest

from devcluster.setup.engine import engine_prefix
from devcluster.setup.makers import makers_package
from kvseal.gate import limits
from kvseal.gate.refusal import Refusal
from kvseal.gate.screening.engines import ROUTES
from kvseal.gate.screening.screened import screen
from kvseal.gate.screening.templates import NOT_VARIABLES
from tests.gate.rig import CHAT, HELLO
from tests.sglang.pod import source

pytestmark = pytest.mark.parametrize("engine", ROUTES)


def passed(engine, arguments, body=HELLO):
    data = json.dumps(body | {"chat_template_kwargs": arguments}).encode()
    salted = screen(ROUTES[engine].served[CHAT], data).salted("")
    return json.loads(salted)["chat_template_kwargs"]


@pytest.mark.parametrize(
    "arguments",
    [
        {"enable_thinking": False, "force_nonempty_content": True},
        {"model_identity": "You are Ada.", "builtin_tools": ["browser"], "date_string": None},
        {"documents": [{"title": "a", "text": "b" * 100_000}], "controls": {"length": "short"}},
    ],
)
def test_a_templates_variables_pass_whole(engine, arguments):
    assert passed(engine, arguments) == arguments


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("chat_template", "measured"),
        ("template_jinja", "measured"),
        ("conversation", "has screened"),
        ("max_length", "tokenizer"),
        ("tokenizer_kwargs", "tokenizer"),
        ("return_tensors", "tokenizer"),
    ],
)
def test_an_argument_that_is_no_variable_is_refused_by_name(engine, name, reason):
    with pytest.raises(Refusal, match=reason) as refused:
        passed(engine, {name: 1})
    assert refused.value.field == f"chat_template_kwargs.{name}"


def test_arguments_are_few(engine):
    most = dict.fromkeys(map(str, range(limits.TEMPLATE_ARGUMENTS)), True)
    assert passed(engine, most) == most
    with pytest.raises(Refusal, match="64 arguments at most"):
        passed(engine, most | {"one more": True})


def test_no_variable_is_so_long_that_repeating_it_would_fill_the_engines_memory(engine):
    long_chat, half = {"messages": HELLO["messages"] * 1024}, "a" * 2**15
    assert passed(engine, {"eos_token": half}, long_chat)
    for arguments, body in [
        ({"eos_token": half, "bos_token": half}, long_chat),
        ({"eos_token": half * 2, "xml_tools": ["a"] * 1024}, HELLO),
        ({"eos_token": half * 2}, {"messages": [{"role": "user", "content": ["a"] * 1024}]}),
    ]:
        with pytest.raises(Refusal, match="may repeat a variable"):
            passed(engine, arguments, body)


def test_braces_in_text_and_a_long_list_of_its_own_are_not_held_against_a_variable(engine):
    code = {"messages": [{"role": "user", "content": "{}" * 50_000}]}
    assert passed(engine, {"custom_instructions": "a" * 4096}, code)
    pages = [{"text": "a" * 1000}] * 300
    assert passed(engine, {"pages": pages})
    assert passed(engine, {"documents": pages}, {"messages": HELLO["messages"] * 300})


def tokenizer_files(engine):
    if engine == "sglang":
        site, own = source().parent, []
    else:
        site = next(engine_prefix().glob("lib/python3*/site-packages"))
        own = [*site.glob("vllm/tokenizers/*.py"), *makers_package().glob("vllm/tokenizers/*.py")]
    return [*own, *site.glob("transformers/tokeniz*.py"), site / "transformers/processing_utils.py"]


@pytest.mark.engine
def test_every_parameter_of_the_engines_tokenizers_has_a_rule(engine):
    texts = (file.read_text() for file in tokenizer_files(engine))
    trees = (ast.parse(text) for text in texts if "def apply_chat_template" in text)
    parameters = {
        parameter.arg
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef) and node.name == "apply_chat_template"
        for parameter in (*node.args.args[1:], *node.args.kwonlyargs)
    }
    assert {"chat_template", "tokenizer_kwargs"} < parameters <= NOT_VARIABLES.keys()

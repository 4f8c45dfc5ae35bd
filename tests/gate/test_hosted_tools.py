import json

import pytest

from kvseal.gate.refusal import Refusal
from kvseal.gate.screening.engines import ROUTES
from kvseal.gate.screening.screened import screen
from tests.gate.rig import BODIES, MESSAGES, RESPONSES

pytestmark = pytest.mark.parametrize("engine", ROUTES)

OWN = {"type": "function", "name": "paint"}
CLIENTS_SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools."}
WEB = {"type": "web_search", "external_web_access": False}
HOSTED = [
    WEB,
    {"type": "mcp", "server_label": "docs", "server_url": "https://mcp.invalid"},
    {"type": "code_interpreter", "container": {"type": "auto"}},
    {"type": "tool_search"},
    {"type": "from_a_newer_api"},
]
ANTHROPIC_OWN = {"name": "paint", "input_schema": {}}
ANTHROPIC_WEB = {"type": "web_search_20250305", "name": "web_search"}


def screened(engine, path, **extra):
    result = screen(ROUTES[engine].served[path], json.dumps(BODIES[path] | extra).encode())
    return json.loads(result.salted("")), result.dropped


def allowed(mode, *tools):
    return {"type": "allowed_tools", "mode": mode, "tools": list(tools)}


@pytest.mark.parametrize("choice", ["auto", "none", "required", OWN])
def test_a_hosted_tool_that_is_only_offered_is_left_out_and_counted(engine, choice):
    tools = [OWN, *HOSTED, CLIENTS_SEARCH]
    body, dropped = screened(engine, RESPONSES, tools=tools, tool_choice=choice)
    assert (body["tools"], body["tool_choice"]) == ([OWN, CLIENTS_SEARCH], choice)
    assert dropped == len(HOSTED)


@pytest.mark.parametrize("kind", ["additional_tools", "tool_search_output"])
def test_it_is_left_out_of_a_namespace_and_of_an_item_that_adds_tools(engine, kind):
    def item(*hosted):
        namespace = {"type": "namespace", "name": "art", "tools": [OWN, *hosted]}
        return {"type": kind, "tools": [*hosted, namespace]}

    body, dropped = screened(engine, RESPONSES, input=[item(WEB)])
    assert (body["input"], dropped) == ([item()], 2)


@pytest.mark.parametrize(
    ("given", "sent"),
    [(allowed("required", OWN, WEB), allowed("required", OWN)), (allowed("auto", WEB), "none")],
)
def test_it_is_left_out_of_the_allowed_tools(engine, given, sent):
    body, _ = screened(engine, RESPONSES, tools=[OWN, WEB], tool_choice=given)
    assert body["tool_choice"] == sent


@pytest.mark.parametrize(
    "choice", [{"type": "auto"}, {"type": "any"}, {"type": "tool", "name": "paint"}]
)
def test_anthropics_server_tools_are_left_out_too(engine, choice):
    own = [ANTHROPIC_OWN, ANTHROPIC_OWN | {"type": "custom"}]
    body, dropped = screened(engine, MESSAGES, tools=[ANTHROPIC_WEB, *own], tool_choice=choice)
    assert (body["tools"], body["tool_choice"], dropped) == (own, choice, 1)


@pytest.mark.parametrize("kind", ["function", "web_search_20250305"])
def test_a_tool_with_a_schema_is_the_clients_own_and_reaches_the_engine_as_one(engine, kind):
    tools = [ANTHROPIC_OWN | {"type": kind}]
    body, dropped = screened(engine, MESSAGES, tools=tools, tool_choice={"type": "any"})
    assert (body["tools"], dropped) == ([ANTHROPIC_OWN], 0)


@pytest.mark.parametrize(
    ("path", "tools", "choice"),
    [
        (RESPONSES, [OWN, WEB], {"type": "web_search"}),
        (RESPONSES, [OWN, *HOSTED], {"type": "mcp", "server_label": "docs"}),
        (RESPONSES, HOSTED, "required"),
        (RESPONSES, [OWN, WEB], allowed("required", WEB)),
        (MESSAGES, [ANTHROPIC_OWN, ANTHROPIC_WEB], {"type": "tool", "name": "web_search"}),
        (MESSAGES, [ANTHROPIC_WEB], {"type": "any"}),
    ],
)
def test_a_hosted_tool_that_is_demanded_is_refused(engine, path, tools, choice):
    with pytest.raises(Refusal, match="client's own tools") as refused:
        screened(engine, path, tools=tools, tool_choice=choice)
    assert (refused.value.status, refused.value.field) == (400, "tool_choice")

import asyncio

import pytest

from kvseal.engines.grammars import verdicts
from kvseal.engines.grammars.fork_server import Killed
from kvseal.engines.grammars.outline import has_grammar, outline
from kvseal.engines.grammars.verdicts import Answered, Queue, Refused, Verdicts
from tests.grammars.rig import cache_under, holder

CHAT = "/v1/chat/completions"
TOOLS = [{"type": "function", "function": {"name": "f"}}]


class Children:
    """A request's `regex` is its grammar, and says how the trial goes."""

    def __init__(self, **policy):
        self.jobs, self.may_end = [], asyncio.Event()
        self._queue, self._cache = Queue(self._run), cache_under(**policy)

    def request(self, who="acme"):
        return Verdicts(holder(who), self._queue, self._cache)

    async def _run(self, job):
        self.jobs.append(job)
        if request := job.get("request"):
            if request["regex"] == "malformed":
                return {"status": 422, "body": "no"}
            return {"grammars": [{"regex": request["regex"]}]}
        await asyncio.sleep(0)
        if (regex := job["grammar"]["regex"]).startswith("slow"):
            await self.may_end.wait()
        if regex == "explosive":
            raise Killed
        return {"changes": {}}


def said(text, **more):
    return {"messages": [{"role": "user", "content": text}], "regex": "a+", **more}


async def test_a_repeat_is_not_tried_again_whatever_its_prompt_and_another_tenants_is():
    children = Children()
    await children.request().try_request(CHAT, said("one"))
    repeat = children.request()
    assert repeat.has_passed(CHAT, said("two", seed=3, max_tokens=9, stream=True))
    await repeat.try_grammar({"regex": "a+"})
    assert len(children.jobs) == 2
    assert not repeat.has_passed(CHAT, said("one", a_field_of_a_later_engine=1))
    await children.request("zephyr").try_request(CHAT, said("one"))
    assert len(children.jobs) == 4


async def test_requests_that_arrive_together_share_one_trial():
    children = Children()
    await asyncio.gather(*(children.request().try_request(CHAT, said("one")) for _ in range(9)))
    assert len(children.jobs) == 2


async def test_with_the_cache_off_each_request_is_tried_and_only_once():
    children = Children(enabled=False)
    for count in (2, 4):
        request = children.request()
        await request.try_request(CHAT, said("one"))
        await request.try_grammar({"regex": "a+"})
        assert len(children.jobs) == count


async def test_a_grammar_whose_child_was_killed_is_refused_and_gets_another_chance():
    children = Children()
    for _ in range(3):
        with pytest.raises(Refused, match="too much time, memory or stack"):
            await children.request().try_request(CHAT, said("one", regex="explosive"))
    assert sum("grammar" in job for job in children.jobs) == 3


async def test_a_request_that_failed_its_rehearsal_has_not_passed():
    children, request = Children(), said("one", regex="malformed")
    with pytest.raises(Answered):
        await children.request().try_request(CHAT, request)
    assert not children.request().has_passed(CHAT, request)


async def test_one_tenants_flood_of_trials_does_not_hold_up_anothers():
    children = Children()
    flooders = verdicts.TRIALS_AT_ONCE - 2
    trials = (
        children.request(f"flooder {at % flooders}").try_grammar({"regex": f"slow {at}"})
        for at in range(50)
    )
    flood = asyncio.gather(*trials)
    await asyncio.sleep(0)
    await asyncio.wait_for(children.request("zephyr").try_request(CHAT, said("one")), 30)
    assert len(children.jobs) == flooders + 1 + 2
    children.may_end.set()
    await flood


async def test_only_so_many_children_run_at_once():
    children = Children()
    trials = (children.request(str(at)).try_grammar({"regex": "slow"}) for at in range(50))
    crowd = asyncio.gather(*trials)
    for _ in range(9):
        await asyncio.sleep(0)
    assert len(children.jobs) == verdicts.TRIALS_AT_ONCE
    children.may_end.set()
    await crowd


async def test_a_child_that_hangs_is_given_up_and_not_held_against_its_grammar(monkeypatch):
    children = Children()
    monkeypatch.setattr(verdicts, "WALL_SECONDS", 0)
    with pytest.raises(Refused, match="send it again"):
        await children.request().try_grammar({"regex": "slow"})
    monkeypatch.undo()
    children.may_end.set()
    assert await children.request().try_grammar({"regex": "slow"}) == {}


@pytest.mark.parametrize(
    "request_",
    [
        {"tools": TOOLS},
        {"messages": [{"role": "developer", "tools": TOOLS}]},
        {"messages": [{"role": "system", "content": [{"type": "tool_addition", "tool": {}}]}]},
        {"response_format": {"type": "json_object"}},
        {"text": {"format": {"type": "json_schema"}}},
        {"output_config": {"format": {"type": "json_schema"}}},
        {"structured_outputs": {"choice": ["a"]}},
        {"sampling_params": [{}, {"ebnf": "root ::= []"}]},
    ],
)
def test_a_grammar_is_found_wherever_a_request_holds_it(request_):
    assert has_grammar(request_)
    assert has_grammar(outline(request_))


def test_a_plain_request_has_no_trial():
    assert not has_grammar({"text": "hi", "tools": [], "response_format": {"type": "text"}})


def test_a_trial_is_given_no_prompt_and_no_media():
    media = [{"type": "image_url", "image_url": {"url": "https://secret"}}]
    turns = [{"role": "user", "content": media}, {"content": "secret", "tools": TOOLS}]
    prompts = dict.fromkeys(["prompt", "text", "system", "instructions"], "secret")
    assert "secret" not in str(outline({"messages": turns, "input": turns, **prompts}))


def test_a_trial_sees_the_tools_that_a_conversation_adds_and_removes():
    changes = [{"type": kind, "tool": {"name": "f"}} for kind in ("tool_addition", "tool_removal")]
    turns = [{"role": "system", "content": [{"type": "text", "text": "secret"}, *changes]}]
    assert outline({"messages": turns})["messages"][1:] == [{"role": "system", "content": changes}]


def test_a_deferred_tool_is_tried_as_if_it_were_loaded():
    tool = {
        "type": "function",
        "defer_loading": True,
        "function": {"name": "f", "defer_loading": 1},
    }
    assert outline({"tools": [tool]}) == {"tools": TOOLS}

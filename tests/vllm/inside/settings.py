"""What kvseal knows of vLLM's flags from outside, held against its real parser."""

import vllm

from kvseal.engines.vllm.settings import VLLM
from tests.vllm.inside.core import PARSER

ACTIONS = PARSER._option_string_actions


def test_no_real_flag_is_taken_for_another():
    for typed, action in ACTIONS.items():
        assert ACTIONS.get(VLLM.options([typed])[0].flag) is action, typed


def test_each_short_form_of_a_flag_that_kvseal_judges_is_known():
    for typed, action in ACTIONS.items():
        if not typed.startswith("--") and VLLM.spellings.keys() & action.option_strings:
            assert typed in VLLM.aliases


def test_the_latest_vllm_has_each_flag_that_is_judged_and_none_that_is_said_to_be_removed():
    assert not VLLM.removed_flags.keys() & ACTIONS
    if vllm.__version__.startswith(VLLM.tested_versions[-1]):
        # The first is read before the parser, and the second went with cascade attention.
        gone = {"--omni", "--no-disable-cascade-attn", *VLLM.removed_flags}
        assert VLLM.spellings.keys() - ACTIONS.keys() == gone

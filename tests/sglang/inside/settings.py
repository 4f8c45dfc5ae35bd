"""What kvseal knows of SGLang's flags from outside, held against its real parser."""

import argparse

from sglang.srt.server_args import REMOVED_FLAGS, ServerArgs

from kvseal.engines.sglang.settings import SGLANG

ServerArgs.add_cli_args(PARSER := argparse.ArgumentParser())
ACTIONS = PARSER._option_string_actions


def test_no_real_flag_is_taken_for_another():
    for typed, action in ACTIONS.items():
        assert ACTIONS.get(SGLANG.options([typed])[0].flag) is action, typed


def test_a_flag_that_kvseal_judges_is_sglangs_and_is_known_by_all_its_names():
    for known in SGLANG.spellings:
        assert {*ACTIONS[known].option_strings} <= SGLANG.spellings.keys()


def test_a_flag_that_is_said_to_be_removed_is():
    assert SGLANG.removed_flags.keys() <= REMOVED_FLAGS.keys()

"""That the command's flags reach the parts that act on them."""

import argparse

import pytest

from kvseal.cli import gate as command
from tests.gate.rig import started
from tests.gate.test_tokens import FLAGS, OLD, key_set, token


def identity(*flags):
    command.shared_arguments(parser := argparse.ArgumentParser(), identity_required=True)
    return command.identity_of(parser.parse_args(flags))


@pytest.mark.engine
def test_the_audience_may_be_in_another_claim(tmp_path):
    (keys := tmp_path / "jwks.json").write_bytes(key_set(old=OLD))
    with started(identity=[*FLAGS, "--jwks-file", keys, "--audience-claim=client_id"]) as gate:
        tokens = token(aud=None, client_id="chat"), token(aud="chat")
        assert [gate.ask(key=one).status for one in tokens] == [200, 401]


def test_the_audiences_claim_is_part_of_a_revision_only_once_it_is_given():
    assert identity("--api-keys=/keys") == ["/keys", *["None"] * 13]
    assert identity(*FLAGS) != identity(*FLAGS, "--audience-claim=client_id")

"""That the command's flags reach the parts that act on them."""

import argparse
import json

import pytest

from kvseal.cli import gate as command
from tests.gate.rig import HELLO, started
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


@pytest.mark.engine
def test_an_alias_is_listed_and_is_the_model_itself_with_the_same_cache():
    with started("--model-alias", "gpt-4o", "smol", "gpt-4o", adapters=["nobodys"]) as gate:
        listed = json.loads(gate.ask(b"", method="GET", path="/v1/models").body)["data"]
        assert [model["id"] for model in listed] == ["smol", "gpt-4o"]
        assert gate.salt(HELLO) == gate.salt(HELLO | {"model": "gpt-4o"})
        assert gate.engine.received[-1].body["model"] == "smol"
        assert gate.ask(HELLO | {"model": "gpt-4"}).status == 404


def test_a_field_to_pass_must_be_a_name(capsys):
    with pytest.raises(SystemExit):
        identity("--api-keys=/keys", "--pass-field=one,two")
    assert "must be a field such as" in capsys.readouterr().err

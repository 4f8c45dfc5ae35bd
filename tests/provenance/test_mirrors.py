"""A mirror of the hub that knows less than the hub does."""

import pytest

from kvseal.provenance.fetch import fetch
from kvseal.provenance.origins import FetchError
from kvseal.provenance.source import Source


def test_a_mirror_that_lists_only_main_serves_that_commit_and_no_other(start_hub, tmp_path):
    hub = start_hub({"config.json": "{}", "model.safetensors": "measured"})
    hub.lists_only_main, measured = True, hub.commit
    pinned = Source.parse("hf://acme/llm").at(measured)
    assert fetch(pinned, tmp_path / "first") == measured
    hub.files["model.safetensors"] = "newer"
    with pytest.raises(FetchError, match="the hub answered 404"):
        fetch(pinned, tmp_path / "second")

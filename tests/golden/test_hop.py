"""Gates of two releases serve side by side, so they must rank alike and read the same offers."""

import json
from pathlib import Path

from kvseal import Keyring
from kvseal.core.boundary import Provenance
from kvseal.core.keyring import Key
from kvseal.gate.routing.offer import Offer, fleet_of
from kvseal.gate.routing.placement import conversation_key, ranking

SAMPLE = json.loads(Path(__file__).with_name("hop.json").read_text())


def test_the_sample_offer_is_read_and_its_conversation_is_ranked_as_before():
    ring = Keyring(identity=bytes.fromhex(SAMPLE["identityKey"]), current=Key.generate())
    provenance = Provenance(**SAMPLE["provenance"])
    offer = Offer.loads(SAMPLE["offer"], provenance)
    key = conversation_key(ring, offer.caller.boundary.digest(ring), SAMPLE["opening"])
    assert fleet_of(provenance) == SAMPLE["fleet"]
    assert (offer.caller.identity.user, offer.claim.key) == ("zoë", key)
    assert ranking(key, sorted(SAMPLE["ranking"])) == SAMPLE["ranking"]

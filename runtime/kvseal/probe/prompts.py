"""Random text that no cache can have seen."""

import random
from dataclasses import dataclass

# Common enough to be one token each, so that all prompts cost the same.
WORDS = """
    time year people way day man thing woman life child world school state family student group
    country problem hand part place case week company system program question work night point
    home water room mother area money story fact month lot right study book eye job word business
    issue side kind head house service friend father power hour game line end member law car city
    name team minute idea body back parent face level office door health person art history party
    result change morning reason research girl moment air teacher force food music road field
    table paper river tree light sound color market price window garden island letter bridge
    horse stone glass train ship star wall floor summer winter rain wind fire snow bird fish milk
""".split()  # noqa: SIM905
ENDING_WORDS = 4


@dataclass(frozen=True)
class Prompt:
    prefix: str
    # New in each request, so that a cache of whole replies cannot stand in for the KV cache.
    ending: str
    # Asks a kvseal fleet for another placement, since it keeps each conversation on one replica.
    detour: int = 0


def prefix(words: int, rng: random.Random) -> str:
    return " ".join(rng.choices(WORDS, k=words))


def continuing(prefix: str, rng: random.Random, detour: int = 0) -> Prompt:
    return Prompt(prefix, " ".join(rng.choices(WORDS, k=ENDING_WORDS)), detour)

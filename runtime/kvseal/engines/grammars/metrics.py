"""What is done with grammars. It is in the engine's /metrics, and names no tenant."""

from prometheus_client import Counter

TRIALS = Counter("kvseal_grammar_trials", "Grammars tried in a capped process", ["result"])
COMPILATIONS = Counter("kvseal_grammar_compilations", "Grammars that a scheduler has compiled")
TOO_SLOW = Counter("kvseal_grammars_too_slow", "Requests ended for their grammar's cost in a step")

"""The isolation test: does one tenant's prompt speed up another's?

`kvseal probe` runs it. What is here reads a stored result, and draws it.

It follows Gu et al., "Auditing Prompt Caching in Language Model APIs" (arXiv 2502.07776), but with
a paired test. Each round draws three random prompts: a new one, one that the other tenant has sent,
and one that this tenant has sent. The tenant sends all three in random order, and the tenants swap
roles each round. To reach every replica, earlier prompts are repeated, some under other sessions.
These prompts push some real ones out of the server's cache.

Wilcoxon's signed-rank test compares the times within rounds. The order is random and the number of
rounds is fixed, so the false-alarm rate (`--alpha`) holds however the load drifts. A reported hit
can convict a server, but only timing can clear one, since a gateway may count by tenant over a
shared cache.
"""

from kvseal.probe.plot import svg
from kvseal.probe.result import Result, load
from kvseal.probe.verdict import Verdict

__all__ = ["Result", "Verdict", "load", "svg"]

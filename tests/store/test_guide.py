"""docs/library.md, and the reference that it links to, say what the code does."""

import re
from pathlib import Path

from prometheus_client import Counter, Histogram

from kvseal import SealedCache
from kvseal.store import metrics
from kvseal.store.redis.url import OPTIONS
from tests.store.rig import Clock

GUIDE = (Path(__file__).parents[2] / "docs/library.md").read_text()
REFERENCE = (Path(__file__).parents[2] / "docs/resources.md").read_text()


def test_the_guides_programs_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Held still, so that no epoch ends between a write and its read.
    monkeypatch.setitem(SealedCache.__init__.__kwdefaults__, "clock", Clock())
    first, rotation, _ = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
    names = {}
    exec(first + rotation, names)
    assert names["cache"].top_tenants() == [(names["cache"].tenant_label("acme"), 1)]


def test_the_guide_names_every_call_option_and_metric():
    calls = [f"{name}(" for name in vars(SealedCache) if name[0] != "_"]
    series = [*metrics.REJECTS.values(), *vars(metrics).values()]
    names = [one.describe()[0].name for one in series if isinstance(one, Counter | Histogram)]
    assert [word for word in (*calls, *OPTIONS) if word not in GUIDE] == []
    assert [name for name in names if name not in REFERENCE] == []

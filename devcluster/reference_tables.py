"""The reference's tables of models, alerts, metrics and variables, each read from its source."""

import importlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import yaml
from prometheus_client import Metric
from prometheus_client.metrics import MetricWrapperBase

from devcluster.setup.cache import CHECKOUT
from kvseal.engines.grammars import metrics as grammars
from kvseal.engines.launch.launcher import VARIABLES
from kvseal.gate import metrics as gate
from kvseal.gate.usage.totals import Totals
from kvseal.state import metrics as state
from kvseal.store import metrics as store
from kvseal_operator.reconcile import metrics as operator

RULES = CHECKOUT / "charts" / "kvseal" / "monitoring" / "rules.yaml"
MODELS = """## Models

Look for your model by name, or by its kind of state. **Live** means that the real engine served a \
tiny model with random weights and that kind of state, on a CPU. **Stand-in** means that the \
engine's real scheduler and cache ran with a small program in the model's place. The named models \
themselves [have not run](support.md).
"""
ALERTS = """## Alerts

Each alert links to its runbook.
"""
METRICS = """## Metrics

[Operations](operations.md#metrics) says where they are served, and which to start with.
"""
LAUNCHER = f"""## The launcher's variables

The operator sets these. [The launcher](engines.md#the-launcher)'s `--help` lists them too.

```
{VARIABLES}```
"""
Row = Sequence[str]


def sections() -> Iterator[str]:
    # By name, so that mypy does not follow it into the tests.
    models = importlib.import_module("tests.conformance.models")
    yield from (MODELS, _table(models.HEADINGS, models.rows()))
    yield from (ALERTS, _table(("Alert", "Fires when", "Severity"), sorted(_alerts(), key=_last)))
    yield METRICS
    for whose, defined in {
        "gate": [*vars(gate).values(), *Totals("").collect()],
        "engine": [*vars(state).values(), *vars(grammars).values()],
        "store": [*vars(store).values(), *store.REJECTS.values()],
        "operator": [*vars(operator).values(), *operator.Resources().collect()],
    }.items():
        yield f"### The {whose}'s metrics\n"
        yield _table(("Metric", "Type", "Meaning"), sorted(set(_metrics(defined))))
    yield LAUNCHER


def _alerts() -> Iterator[Row]:
    for group in yaml.safe_load(RULES.read_text())["groups"]:
        for rule in (one for one in group["rules"] if "alert" in one):
            notes = rule["annotations"]
            name = f"[`{rule['alert']}`]({notes['runbook_url'].removeprefix('docs/')})"
            yield name, notes["description"], rule["labels"]["severity"]


def _last(row: Row) -> str:
    return row[-1]


def _metrics(values: Iterable[Any]) -> Iterator[tuple[str, str, str]]:
    for value in values:
        if isinstance(value, MetricWrapperBase) and not value._labelvalues:
            [family] = value.describe()
        elif isinstance(value, Metric):
            family = value
        else:
            continue
        name = family.name + ("_total" if family.type == "counter" else "")
        labels = ",".join(getattr(value, "_labelnames", ()))
        yield f"`{name}{{{labels}}}`" if labels else f"`{name}`", family.type, family.documentation


def _table(headings: Row, rows: Iterable[Row]) -> str:
    head, *body = (f"| {' | '.join(row)} |\n" for row in (headings, *rows))
    return f"{head}|{'---|' * len(headings)}\n{''.join(body)}"

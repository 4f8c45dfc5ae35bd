"""A report as one HTML page. It is built as a tree, so no text in it can become markup."""

import base64
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from importlib.resources import files
from xml.etree.ElementTree import Element, SubElement, tostring

from kvseal.probe import svg
from kvseal.probe.summary import REASONS, sensitivity
from kvseal_operator.api.status import Revision
from kvseal_operator.evidence.document import Event, Evidence, Pod, Section

NOTHING_FROM_OUTSIDE = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
Draw = Callable[[Element, Evidence], None]


def page(evidence: Evidence) -> str:
    title = f"KV cache isolation: {evidence.namespace}/{evidence.name}"
    root = Element("html", lang="en")
    head, body = SubElement(root, "head"), SubElement(root, "body")
    SubElement(head, "meta", charset="utf-8")
    SubElement(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    policy = {"http-equiv": "Content-Security-Policy", "content": NOTHING_FROM_OUTSIDE}
    SubElement(head, "meta", policy)
    _add(head, "title", title)
    SubElement(head, "style").text = files(__package__).joinpath("page.css").read_text()
    _add(body, "h1", title)
    _summary(body, evidence)
    for name, (heading, draw) in SECTIONS.items():
        section = SubElement(body, "section", id=name)
        _add(section, "h2", heading)
        for gap in evidence.missing:
            if gap.section == name:
                _add(section, "p", f"Missing: {gap.why}.", "missing")
        if why := evidence.not_needed.get(name):
            _add(section, "p", f"Not needed: {why}.")
        draw(section, evidence)
    return f"<!DOCTYPE html>\n{tostring(root, 'unicode', method='html')}\n"


def _summary(body: Element, evidence: Evidence) -> None:
    period, erasure = evidence.period, evidence.erasure
    if erasure:
        _add(body, "p", erasure.verdict, "clear" if erasure.gone else "finding")
    _facts(
        body,
        {
            "Made": evidence.made_at,
            "History from": period.since or "the start",
            "History until": period.until or "now",
            "Tenants": f"only the label {evidence.tenant_label}"
            if evidence.tenant_label
            else "all",
        },
    )
    _add(body, "p", "The history covers that period. The rest is as it was when this was made.")
    for finding in evidence.findings:
        _add(body, "p", finding, "finding")
    if lacking := dict.fromkeys(SECTIONS[gap.section][0] for gap in evidence.missing):
        _add(body, "p", f"Evidence is missing under: {'; '.join(lacking)}.", "missing")
    if not (evidence.findings or erasure):
        _add(body, "p", "The evidence that is here shows no fault.", "" if lacking else "clear")


def _provenance(section: Element, evidence: Evidence) -> None:
    for revision in evidence.provenance or ():
        adapters = {f"Adapter {one.name}": one.weights_sha256 for one in revision.adapters}
        whole = revision if isinstance(revision, Revision) else None
        facts = {
            "Revision": revision.id,
            "Model": f"{revision.model}, from {whole.uri}" if whole else revision.model,
            "Commit": revision.commit,
            "Weights SHA-256": revision.weights_sha256,
            "Tokenizer SHA-256": revision.tokenizer_sha256,
            **adapters,
            "Draft model": revision.draft and revision.draft.weights_sha256,
            "Engine": revision.engine,
            "Engine image": whole and whole.image,
            "Image digest": revision.image_digest,
            "Region": revision.region,
            "Zone": revision.zone,
            "Measured": revision.measured_at,
        }
        _facts(section, facts)


def _keys(section: Element, evidence: Evidence) -> None:
    if not (keys := evidence.keys):
        return
    facts = {"Key id": keys.key_id, "In use since": keys.in_use_since, "Rotates": keys.rotation}
    _facts(section, facts | {"Keyring id": keys.keyring_id})
    _add(section, "p", "These two lists say what kvseal's runtime does. They are not measurements.")
    for heading, lines in (("Derivation", keys.derivation), ("Validation", keys.validation)):
        _add(section, "h3", heading)
        listed = SubElement(section, "ul")
        for line in lines:
            _add(listed, "li", line)


def _lifetimes(section: Element, evidence: Evidence) -> None:
    if policy := evidence.lifetimes:
        facts = {
            "Caching is on": policy.caching,
            "Lifetime unused": f"{policy.ttl_seconds} s",
            "Lifetime at most": f"two epochs of {policy.epoch_seconds} s",
            "Who shares a cache": policy.scope,
            "Scrubbing": policy.scrub,
            "Batching": policy.batching,
            "Generation": policy.generation,
            "Policy digest": policy.policy,
        }
        _facts(section, facts)


def _pod_name(pod: Pod) -> str:
    return f"{pod.name} (worker of {pod.worker_of})" if pod.worker_of else pod.name


def _pods(section: Element, evidence: Evidence) -> None:
    if evidence.pods is not None:
        rows = [
            (_pod_name(p), p.started_at, p.revision, p.runtime, p.key_id, p.follows_policy)
            for p in evidence.pods
        ]
        _table(section, ("Pod", "Made", "Revision", "Runtime", "Key id", "Follows policy"), rows)


def _history(section: Element, evidence: Evidence) -> None:
    for kind, events in evidence.history or ():
        _add(section, "h3", kind.capitalize())
        rows = [(e.time, e.event, e.message, _reason(e), _details(e)) for e in events]
        _table(section, ("Time", "Event", "What", "Reason", "Details"), rows)


def _reason(event: Event) -> object:
    return event.details.get("why") or event.details.get("reason") or ""


def _details(event: Event) -> str:
    return ", ".join(
        f"{name}: {value if isinstance(value, str) else json.dumps(value)}"
        for name, value in event.details.items()
        if name not in ("why", "reason", "target") and value not in (None, [], {})
    )


def _rejects(section: Element, evidence: Evidence) -> None:
    if not evidence.rejects:
        return
    _add(section, "p", "Since each engine started. Violations and self-tests are the whole pod's.")
    causes = [f"Rejected: {cause}" for cause in evidence.rejects[0].rejects]
    rows = [
        (c.pod, *c.rejects.values(), c.violations, c.self_tests_passed, c.self_tests_failed)
        for c in evidence.rejects
    ]
    _table(section, ("Pod", *causes, "Violations", "Self-tests passed", "Self-tests failed"), rows)


def _store(section: Element, evidence: Evidence) -> None:
    if scan := evidence.store:
        facts = {
            "Entries": scan.entries,
            "Longest TTL": f"{scan.longest_ttl_seconds:.0f} s",
            "With a TTL above the policy": scan.above_ttl,
            "With no TTL": scan.without_ttl,
            **{f"Of revision {name}": count for name, count in scan.revisions.items()},
        }
        _facts(section, facts)


def _probe(section: Element, evidence: Evidence) -> None:
    if not (result := evidence.probe):
        return
    verdict = f"{result.findings.verdict}. {REASONS[result.findings.reason]}"
    facts = {"Verdict": verdict, "Of": f"{result.model} at {result.url}", "Run": result.started_at}
    _facts(section, facts)
    _add(section, "p", sensitivity(result))
    plot = base64.b64encode(svg(result).encode()).decode()
    alt = "Times to first token: a new prompt, another tenant's, and the tenant's own."
    SubElement(section, "img", src=f"data:image/svg+xml;base64,{plot}", alt=alt)


SECTIONS: dict[Section, tuple[str, Draw]] = {
    "provenance": ("Provenance", _provenance),
    "keys": ("Keys and validation", _keys),
    "lifetimes": ("Policy", _lifetimes),
    "pods": ("Pods", _pods),
    "rejects": ("Rejects and self-tests", _rejects),
    "store": ("Scan of the store", _store),
    "probe": ("Probe", _probe),
    "history": ("History", _history),
}


def _facts(parent: Element, facts: Mapping[str, object]) -> None:
    listed = SubElement(parent, "dl")
    for name, value in facts.items():
        if value is not None:
            _add(listed, "dt", name)
            _add(listed, "dd", value)


def _table(parent: Element, headings: Sequence[str], rows: Sequence[Iterable[object]]) -> None:
    if not rows:
        _add(parent, "p", "None found.")
        return
    table = SubElement(SubElement(parent, "div"), "table")
    for tag, cells in (("th", headings), *(("td", row) for row in rows)):
        line = SubElement(table, "tr")
        for cell in cells:
            _add(line, tag, cell)


def _add(parent: Element, tag: str, value: object, kind: str = "") -> None:
    if isinstance(value, datetime):
        value = f"{value.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"
    elif value is None or isinstance(value, bool):
        value = {None: "unknown", True: "yes", False: "no"}[value]
    # Control and direction marks could make a reason read as something that it is not.
    text = "".join(each if each.isprintable() else " " for each in str(value))
    SubElement(parent, tag, {"class": kind} if kind else {}).text = text

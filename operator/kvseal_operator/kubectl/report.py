"""`kubectl kvseal report`."""

import argparse
import sys
from datetime import UTC, datetime
from pathlib import Path

from kvseal.core.boundary import tenant_label
from kvseal.core.errors import ConfigError
from kvseal_operator.kubectl import command
from kvseal_operator.kubectl.command import KIND, Commands, Target
from kvseal_operator.kubectl.tenants import keyring_of, warn_if_unknown


def add_commands(commands: Commands) -> None:
    summary = "write an auditor's evidence as one HTML page, or with -o json as JSON"
    parser = command.command(commands, "report", summary, _report)
    add = parser.add_argument
    add("name", metavar="NAME", help=f"the {KIND}")
    add("--to", metavar="FILE", type=Path, action="append", default=[], help="FILE.html or .json")
    add("--since", metavar="TIME", type=_moment, help="where the history starts, as in 2026-07-01")
    add("--until", metavar="TIME", type=_moment, help="the first moment that it leaves out")
    add("--audit-log", metavar="FILE", nargs="+", action="extend", help="the operator's saved log")
    add("--tenant", type=command.nonempty, help="make a report to hand to this tenant")
    add("--probe", metavar="FILE", help="what `kvseal probe --json` printed")
    add("--no-scan", action="store_true", help="run no Job to scan the store")
    add("--timeout", type=command.duration, default="5m", help="for the scan (default: 5m)")
    command.cluster_flags(parser)


def _moment(text: str) -> datetime:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError("must be as 2026-07-01 or 2026-07-01T09:30Z") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _check(args: argparse.Namespace) -> None:
    if args.since and args.until and args.since >= args.until:
        raise ConfigError("--since must be before --until")
    inputs = {Path(name).resolve() for name in (*(args.audit_log or ()), args.probe) if name}
    for path in args.to:
        if path.suffix not in (".html", ".json"):
            raise ConfigError(f"--to {path}: the name must end in .html or .json")
        if path.resolve() in inputs:
            raise ConfigError(f"--to {path} would overwrite the evidence that it is made from")


def _report(args: argparse.Namespace) -> None:
    # Not at the top, where they would slow down `cache off`.
    from kvseal import probe
    from kvseal_operator.evidence.audit_log import AuditLog, lines_of
    from kvseal_operator.evidence.document import Evidence, Period
    from kvseal_operator.evidence.gather import gather, read_operators
    from kvseal_operator.evidence.page import page
    from kvseal_operator.evidence.tenant import for_tenant

    _check(args)
    result, target = probe.load(args.probe) if args.probe else None, Target(args)
    log = AuditLog(target.namespace, target.name)
    for name in args.audit_log or ():
        log.read(lines_of(name))
    # A resource that is gone still has a history.
    gone = log.events and not target.api.get(KIND, target.namespace, target.name)
    sid = None if gone and not args.tenant else target.read()
    evidence = Evidence(
        namespace=target.namespace,
        name=target.name,
        made_at=datetime.now(UTC).replace(microsecond=0),
        period=Period(since=args.since, until=args.until),
        tenant_label=args.tenant and tenant_label(keyring_of(target), args.tenant),
        probe=result,
    )
    if not args.audit_log:
        read_operators(evidence, target.api, log)
    patience = None if args.no_scan else args.timeout
    gather(evidence, target.api, sid, log, tenant=args.tenant, scan_seconds=patience)

    shown = for_tenant(evidence, sid, args.tenant) if sid and args.tenant else evidence
    texts = {".html": page(shown), ".json": shown.model_dump_json(by_alias=True, indent=2)}
    for path in args.to:
        try:
            path.write_text(texts[path.suffix], encoding="utf-8")
        except OSError as error:
            raise ConfigError(f"--to {path}: {error.strerror}") from None
    if args.output or not args.to:
        sys.stdout.buffer.write(texts[".json" if args.output else ".html"].encode())
    # These are for whoever ran the command, so they are whole even with --tenant.
    notes = [*evidence.findings, *(f"Missing ({g.section}): {g.why}." for g in evidence.missing)]
    if evidence.erasure:
        notes.insert(0, evidence.erasure.verdict)
    elif sid and args.tenant:
        warn_if_unknown(sid, args.tenant)
    for note in notes:
        print(command.table([[note]]), file=sys.stderr)

"""A report's history, from a golden sample of the audit log and damaged copies of it."""

import gzip
import json
from datetime import UTC, datetime, timedelta

import pytest

from devcluster.setup.cache import CHECKOUT
from kvseal.core.errors import ConfigError
from kvseal_operator.api.resources import SecureInferenceDeployment
from kvseal_operator.evidence.audit_log import AuditLog, lines_of
from kvseal_operator.evidence.document import Evidence, Period
from kvseal_operator.evidence.history import add_history
from tests.golden.test_cluster_objects import STORED

SID = SecureInferenceDeployment.model_validate(STORED)
TEXT = (CHECKOUT / "tests" / "golden" / "audit.jsonl").read_text()
LINES = TEXT.splitlines()


def reported(lines, label=None, name="chat", **period):
    where = {"namespace": SID.metadata.namespace, "name": name}
    log = AuditLog(**where)
    log.read(lines)
    evidence = Evidence(
        **where, made_at=datetime.now(UTC), period=Period(**period), tenant_label=label
    )
    add_history(evidence, log, SID, [])
    return evidence


def gaps(lines, **period):
    return " ".join(gap.why for gap in reported(lines, **period).missing)


def without(event, index):
    dropped = [line for line in LINES if f'"event": "{event}"' in line][index]
    return [line for line in LINES if line != dropped]


def test_a_whole_log_has_no_gap_and_gives_each_reason():
    evidence = reported(LINES)
    history = evidence.history
    assert evidence.missing == []
    assert [event.details["why"].split()[-1] for event in history.rotations] == ["1", "2", "3"]
    assert [event.event for event in history.revisions] == ["RevisionCreated"] * 3
    assert "a rollout replaced this revision" in [e.details["reason"] for e in history.purges]
    assert history.switches[0].details["why"] == "a drill"


SAVED = {
    "gzipped": lambda: gzip.compress(TEXT.encode()),
    "by PowerShell": lambda: TEXT.replace("\n", "\r\n").encode("utf-16"),
    "by Notepad": lambda: TEXT.encode("utf-8-sig"),
    "by PowerShell, then gzipped": lambda: gzip.compress(TEXT.encode("utf-16")),
    "after its file was truncated": lambda: bytes(4096) + TEXT.encode(),
    "twice and backwards": lambda: "\n".join(reversed(LINES * 2)).encode(),
    "by kubectl": lambda: "\n".join(f"[pod/x/operator] {line}" for line in LINES).encode(),
    "by a shipper": lambda: "\n".join(json.dumps({"log": line}) for line in LINES).encode(),
    "among others' lines": lambda: b'\xff\n{"a": 1}\n{{{\n[]\n' + TEXT.encode(),
}


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_a_log_reads_the_same_however_it_was_saved(saved, tmp_path):
    (tmp_path / "log").write_bytes(saved())
    evidence = reported(lines_of(str(tmp_path / "log")))

    def events(history):
        return sorted(event.model_dump_json() for _, kind in history for event in kind)

    assert (events(evidence.history), evidence.missing) == (events(reported(LINES).history), [])


def test_a_file_that_is_cut_short_is_an_error(tmp_path):
    (tmp_path / "log").write_bytes(gzip.compress(TEXT.encode())[:-40])
    with pytest.raises(ConfigError, match="ended before"):
        list(lines_of(str(tmp_path / "log")))


def test_what_the_log_lacks_shows_as_missing():
    assert "give saved lines" in gaps([])
    assert reported([]).history is None
    assert "holds nothing from before" in gaps(LINES[-1:])
    assert "1 of the audit lines" in gaps([*LINES, LINES[-1][:-9]])
    assert "a rotation between" in gaps(without("KeyRotated", 1))
    assert "the rotation at" in gaps(without("KeyRotated", -1))
    assert "the making of revision" in gaps(without("RevisionCreated", 1))
    assert SID.status.revision.id in gaps(without("RevisionCreated", -1))


def test_a_period_takes_its_own_events_and_its_own_gaps():
    first, second, third = (event.time for event in reported(LINES).history.rotations)
    assert [e.time for e in reported(LINES, since=second, until=third).history.rotations] == [
        second
    ]
    assert not gaps(without("KeyRotated", 1), until=first - timedelta(milliseconds=1))


def test_another_resources_and_another_tenants_events_are_left_out():
    assert not any(events for _, events in reported(LINES, name="other").history)
    (theirs,) = {
        e.details["tenant"] for e in reported(LINES).history.purges if "tenant" in e.details
    }
    assert theirs in reported(LINES, theirs).history.model_dump_json()
    assert theirs not in reported(LINES, "0" * 16).history.model_dump_json()

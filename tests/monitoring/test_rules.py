"""The alert rules under promtool: each fires on its cause, and none on healthy running."""

import re
import subprocess

import pytest
import yaml

from devcluster.setup.cache import CHECKOUT
from devcluster.setup.programs import program

pytestmark = pytest.mark.engine

RULES = CHECKOUT / "charts" / "kvseal" / "monitoring" / "rules.yaml"
ALERTS = {
    rule["alert"]: rule
    for group in yaml.safe_load(RULES.read_text())["groups"]
    for rule in group["rules"]
    if "alert" in rule
}
ABOUT_THE_OPERATOR = ("KvsealOperatorDown", "KvsealReconcileFailing")
END = 300  # minutes; a series has a value a minute


def replicas(*siblings, up="1x300"):
    """Further pods, each with how many siblings it sees."""
    found = {f'kvseal_gate_siblings{{pod="p{at}"}}': one for at, one in enumerate(siblings)}
    return found | {name.replace("siblings", "engine_up"): up for name in found}


# With a rollout at minute 200, a drill of the switch, one store fault, and a pod's restart.
HEALTHY = {
    "kvseal_operator_leader": "1x100 0x2 1x200",
    'kvseal_resource_state{condition="Ready",reason="Serving"}': "1x300",
    "kvseal_resource_cache_enabled": "1x100 0x5 1x200",
    'kvseal_operator_reconciles_total{result="error"}': "0x100 1+1x3 4x200",
    "kvseal_resource_tenants_off": "0x300",
    "kvseal_resource_unconfirmed_pods": "0x100 2 0x200",
    "kvseal_resource_purges_failing": "0x200 1x3 0x100",
    "kvseal_resource_rotation_due_timestamp_seconds": "6000x101 99000x200",
    'kv_reject_mismatch_total{tenant="a",tier="store"}': "0x300",
    'kv_reject_region_total{tenant="a",tier="store"}': "0x300",
    'kv_miss_total{reason="store_fault"}': "0x150 1x150",
    'kvseal_store_dropped_writes_total{reason="store_fault"}': "0x300",
    "kvseal_store_ttl_above_policy_total": "0x300",
    'kvseal_violations_total{check="worker"}': "0x300",
    "kvseal_engine_fault": "0x300",
    **replicas(*["2x200 0x5 2x100"] * 3),
    "kvseal_self_test_last_pass_timestamp_seconds": "0x90 5400+60x210",
    'kvseal_blocks{state="dirty"}': "3x300",
    "kvseal_blocks_scrubbed_total": "0+50x300",
    'kvseal_scrub_lag_seconds_bucket{le="0.1"}': "0+50x300",
    'kvseal_scrub_lag_seconds_bucket{le="5.0"}': "0+50x300",
    'kvseal_scrub_lag_seconds_bucket{le="+Inf"}': "0+50x300",
    'kvseal_prompt_tokens_total{tier="engine"}': "0+9000x200 0x10 0+9000x90",
    'kvseal_prompt_tokens_total{tier="none"}': "0+9000x200 0+18000x10 180000+9000x90",
}
COLLAPSE = {'kvseal_prompt_tokens_total{tier="engine"}': "0+9000x230 2070000x70"}
FAULT = {"kvseal_engine_fault": "0x100 1x200"}
NO_PASS = {"kvseal_self_test_last_pass_timestamp_seconds": "60x300"}
UNVERIFIED = "kvseal_operator_purge_unverified_timestamp_seconds"
FAULTS = [
    ("KvsealEntryRejected", {'kv_reject_mismatch_total{tenant="a",tier="store"}': "0x295 1x5"}),
    ("KvsealEntryRejected", {'kv_reject_region_total{tenant="a",tier="store"}': "0x295 1x5"}),
    ("KvsealEntryRejected", {'kv_reject_expired_total{tenant="new",tier="store"}': "_x295 1x5"}),
    ("KvsealLedgerViolation", FAULT | {'kvseal_violations_total{check="worker"}': "0x100 1x200"}),
    ("KvsealSelfTestFailed", FAULT | NO_PASS),
    ("KvsealSelfTestOverdue", NO_PASS),
    ("KvsealScrubLag", {'kvseal_scrub_lag_seconds_bucket{le="0.1"}': "0+25x300"}),
    ("KvsealScrubLag", {"kvseal_blocks_scrubbed_total": "7x300"}),
    ("KvsealTtlAbovePolicy", {"kvseal_store_ttl_above_policy_total": "0x295 1x5"}),
    ("KvsealStoreDown", {'kv_miss_total{reason="store_fault"}': "0x285 1+1x15"}),
    ("KvsealStoreDown", {'kvseal_store_dropped_writes_total{reason="store_fault"}': "0+1x300"}),
    ("KvsealHitRatioCollapsed", COLLAPSE),
    (None, COLLAPSE | {"kvseal_resource_cache_enabled": "1x230 0x70"}),
    ("KvsealReplicasApart", replicas(*["2x270 0x30"] * 3)),
    (None, replicas(*["0x300"] * 3, up="0x300")),
    (None, replicas("0x300", "0x300", "_x300")),
    ("KvsealRotationOverdue", {"kvseal_resource_rotation_due_timestamp_seconds": "6000x300"}),
    ("KvsealPurgeFailing", {"kvseal_resource_purges_failing": "0x280 1x20"}),
    ("KvsealPurgeUnverified", {UNVERIFIED: "_x280 16800x20"}),
    ("KvsealPurgeUnverified", {UNVERIFIED: "_x280 16800 stale"}),  # the operator then restarted
    (None, {UNVERIFIED: "_x230 13800x70"}),
    ("KvsealPolicyStale", {"kvseal_resource_unconfirmed_pods": "0x290 1x10"}),
    ("KvsealCacheLeftOff", {"kvseal_resource_cache_enabled": "1x20 0x280"}),
    ("KvsealCacheLeftOff", {"kvseal_resource_tenants_off": "0x20 1x280"}),
    ("KvsealResourceStalled", {'kvseal_resource_state{condition="Stalled"}': "_x280 1x20"}),
    ("KvsealReconcileFailing", {'kvseal_operator_reconciles_total{result="error"}': "0+2x300"}),
    ("KvsealOperatorDown", {"kvseal_operator_leader": "1x280 0x20"}),
    ("KvsealOperatorDown", {"kvseal_operator_leader": "1x270 stale"}),
]


def check(folder, series, query, alert, every="1m"):
    def labelled(name):
        where = 'namespace="team",resource="chat"' + ',pod="chat-1"' * ("pod=" not in name)
        return re.sub(r"\{|$", f"{{{where},", name, count=1).rstrip("}") + "}"

    given = [{"series": labelled(name), "values": value} for name, value in series.items()]
    expected = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
    asked = {"expr": f"group by (alertname) ({query})", "eval_time": f"{END}m"}
    case = {
        "interval": "1m",
        "input_series": given,
        "promql_expr_test": [asked | {"exp_samples": expected}],
    }
    whole = {"rule_files": [str(RULES)], "evaluation_interval": every, "tests": [case]}
    (folder / "case.yaml").write_text(yaml.dump(whole))
    command = [program("promtool"), "test", "rules", folder / "case.yaml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_healthy_running_never_fires_an_alert(tmp_path):
    check(tmp_path, HEALTHY, f'max_over_time(ALERTS{{alertstate="firing"}}[{END}m])', None)


@pytest.mark.parametrize(("alert", "fault"), FAULTS)
def test_a_fault_fires_its_alert_and_no_other(tmp_path, alert, fault):
    # Only the end is judged, so fewer evaluations will do.
    # Each alert says where, but for those about the operator itself.
    where = "" if alert in (None, *ABOUT_THE_OPERATOR) else ',namespace="team",resource="chat"'
    others = f'ALERTS{{alertstate="firing",alertname!="{alert}"}}'
    firing = f'ALERTS{{alertstate="firing"{where}}} or {others}'
    check(tmp_path, HEALTHY | fault, firing, alert, every="3m")


def test_every_alert_is_tested_documented_and_has_a_runbook():
    assert {alert for alert, _ in FAULTS} - {None} == ALERTS.keys()
    runbooks, listed = (
        (CHECKOUT / "docs" / n).read_text() for n in ("runbooks.md", "resources.md")
    )
    anchors = {name.lower().replace(" ", "-") for name in re.findall("\n## (.+)", runbooks)}
    for name, rule in ALERTS.items():
        link = rule["annotations"]["runbook_url"].removeprefix("docs/")
        assert link.removeprefix("runbooks.md#") in anchors
        assert f"[`{name}`]({link})" in listed

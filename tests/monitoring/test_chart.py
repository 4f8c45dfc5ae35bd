"""What the chart renders for the Prometheus Operator and Grafana."""

import json
import subprocess

import pytest
import yaml

from devcluster.setup.cache import CHECKOUT
from devcluster.setup.programs import program
from tests.monitoring.test_rules import ALERTS

pytestmark = pytest.mark.engine

CHART = CHECKOUT / "charts" / "kvseal"


def rendered(**values):
    values = {"image": {"repository": "kvseal"}} | values
    command = [program("helm"), "template", "kvseal", CHART, f"--set-json={json.dumps(values)}"]
    text = subprocess.run(command, capture_output=True, check=True).stdout
    return {(one["kind"], one["metadata"]["name"]): one for one in yaml.safe_load_all(text) if one}


def test_nothing_needs_the_prometheus_operator_unless_asked():
    assert not {"PodMonitor", "PrometheusRule"} & {kind for kind, _ in rendered()}


def test_the_rules_and_the_dashboard_arrive_whole_with_the_sites_links_and_labels():
    settings = {"enabled": True, "labels": {"release": "x"}, "runbooksUrl": "https://wiki.test/r"}
    made = rendered(monitoring=settings)
    rules, dashboard = made["PrometheusRule", "kvseal-rules"], made["ConfigMap", "kvseal-dashboard"]
    alerts = [r for group in rules["spec"]["groups"] for r in group["rules"] if "alert" in r]
    text = json.dumps(alerts, sort_keys=True).replace("https://wiki.test/r#", "docs/runbooks.md#")
    assert text == json.dumps(list(ALERTS.values()), sort_keys=True) != json.dumps(alerts)
    assert all(r["annotations"]["runbook_url"].startswith("https://wiki.test/r#") for r in alerts)
    assert dashboard["data"]["kvseal.json"] == (CHART / "monitoring" / "dashboard.json").read_text()
    assert rules["metadata"]["labels"] == {"release": "x"}
    assert dashboard["metadata"]["labels"] == {"release": "x", "grafana_dashboard": "1"}


def test_the_monitors_scrape_what_the_plain_example_does():
    """The end-to-end tests run that example on a real Prometheus."""
    made = rendered(monitoring={"enabled": True}, namespaces=["team"])
    example = yaml.safe_load((CHECKOUT / "examples" / "prometheus" / "scrape.yaml").read_text())
    for job in example["scrape_configs"]:
        monitor = made["PodMonitor", job["job_name"]]["spec"]
        (endpoint,), (keep, *relabelled) = monitor["podMetricsEndpoints"], job["relabel_configs"]
        assert endpoint["port"] == keep["regex"]
        assert endpoint.get("honorLabels") == job.get("honor_labels")
        label = job["kubernetes_sd_configs"][0]["selectors"][0]["label"]
        assert all(f'"{word}"' in json.dumps(monitor["selector"]) for word in label.split("="))
        assert "__param_token" in [step["targetLabel"] for step in endpoint["relabelings"]]
        # The Prometheus Operator adds `namespace` and `pod` by itself.
        own = [step for step in relabelled if step["target_label"] not in ("namespace", "pod")]
        assert [list(step.values()) for step in endpoint.get("relabelings", ())] == [
            list(step.values()) for step in own
        ]
    assert made["PodMonitor", "kvseal-models"]["spec"]["namespaceSelector"] == {
        "matchNames": ["team"]
    }

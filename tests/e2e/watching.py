"""A real Prometheus in the cluster, with the example's scrape config and the chart's rules."""

import json
import re
import urllib.parse
import urllib.request

import yaml

from devcluster import images
from devcluster.setup.cache import CHECKOUT
from tests.support.cluster import RESTRICTED

MONITORING = CHECKOUT / "charts" / "kvseal" / "monitoring"
NAME = "prometheus"


class Prometheus:
    def __init__(self, cluster):
        self._cluster = cluster
        scope = f"{cluster.namespace}-{NAME}"
        cluster.kubectl("create", "serviceaccount", NAME)
        cluster.kubectl("create", "clusterrole", scope, "--verb=list,watch", "--resource=pods")
        account = f"--serviceaccount={cluster.namespace}:{NAME}"
        cluster.kubectl("create", "clusterrolebinding", scope, f"--clusterrole={scope}", account)
        cluster.apply(*_objects())
        self._address = None
        # A cluster that is not new may hold other resources, with alerts of their own.
        self.ours = f'namespace=~"{cluster.namespace}|"'

    def query(self, expression):
        if not self._address:
            self._cluster.kubectl("wait", f"pod/{NAME}", "--for=condition=Ready", "--timeout=5m")
            self._address = "{}:{}".format(*self._cluster.expose(NAME))
        url = f"http://{self._address}/api/v1/query?query={urllib.parse.quote(expression)}"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(url, timeout=60) as reply:
            return json.load(reply)["data"]["result"]

    def alerts(self):
        """Every alert that has ever fired."""
        found = self.query(f'max_over_time(ALERTS{{alertstate="firing", {self.ours}}}[1h])')
        return [one["metric"] for one in found]

    def dashboard_queries(self):
        """As Grafana would fill them in, over a range that covers the whole test."""
        dashboard = json.loads((MONITORING / "dashboard.json").read_text())
        queries = [t["expr"] for panel in dashboard["panels"] for t in panel.get("targets", ())]
        for variable in dashboard["templating"]["list"][1:]:
            series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            queries.append(f'count_values("n", {series}) by ({label})')
        values = {"namespace": self._cluster.namespace, "resource": "chat"}
        return [re.sub(r"\$(\w+)", lambda name: values.get(name[1], "1h"), q) for q in queries]


def pod_metrics():
    """The series of a model pod's that the rules and the dashboard read."""
    text = "".join(file.read_text() for file in MONITORING.iterdir())
    return set(re.findall(r"\b(?:kv|kvseal)_(?!operator_|resource_)\w+[a-z]\b", text))


def _objects():
    config = yaml.safe_load((CHECKOUT / "examples" / "prometheus" / "scrape.yaml").read_text())
    config["global"] = {"scrape_interval": "2s", "evaluation_interval": "2s"}
    config["rule_files"] = ["rules.yaml"]
    files = {
        "config.yaml": yaml.dump(config),
        "rules.yaml": (MONITORING / "rules.yaml").read_text(),
    }
    container = {
        "name": NAME,
        "image": images.PROMETHEUS,
        "command": ["prometheus", "--config.file=/config/config.yaml", "--storage.tsdb.path=/data"],
        "securityContext": RESTRICTED,
        "volumeMounts": [{"name": name, "mountPath": f"/{name}"} for name in ("config", "data")],
        "readinessProbe": {"httpGet": {"path": "/-/ready", "port": 9090}, "periodSeconds": 2},
    }
    volumes = [{"name": "config", "configMap": {"name": NAME}}, {"name": "data", "emptyDir": {}}]
    pod = {"serviceAccountName": NAME, "containers": [container], "volumes": volumes}
    service = {"selector": {"app": NAME}, "ports": [{"port": 9090, "targetPort": 9090}]}
    named = {"apiVersion": "v1", "metadata": {"name": NAME, "labels": {"app": NAME}}}
    return [
        named | {"kind": "ConfigMap", "data": files},
        named | {"kind": "Pod", "spec": pod},
        named | {"kind": "Service", "spec": service},
    ]

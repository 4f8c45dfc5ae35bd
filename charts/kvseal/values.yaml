image:
  # Required: where you pushed kvseal's image. The operator, the gates and the Jobs all run it.
  repository: ""
  # By default, the chart's appVersion.
  tag: ""
  # Given to the operator and to every pod that it makes, so each namespace needs these Secrets.
  pullSecrets: []

# One acts, and the others stand by.
replicas: 2

# Where the operator acts, and has rights. Empty means every namespace.
namespaces: []

# true: no pod names a user or a group, since the cluster assigns them. auto: true on OpenShift.
assignedUserIds: auto

# For every pod that the operator makes: the certificates to trust, as PEM, in place of the
# image's own; and the proxy for hubs, buckets and identity providers.
caBundle: ""
proxy:
  url: ""
  noProxy: localhost,127.0.0.1,.svc,.cluster.local

resources:
  requests: {cpu: 100m, memory: 192Mi}
  limits: {memory: 512Mi}
nodeSelector: {}
tolerations: []

# PodMonitors, alert rules and a Grafana dashboard. They need the Prometheus Operator's CRDs.
monitoring:
  enabled: false
  # Whatever your Prometheus selects by, such as `release: kube-prometheus-stack`.
  labels: {}
  # Where your people can read docs/runbooks.md. Each alert links to its section there.
  runbooksUrl: docs/runbooks.md

# A Valkey with no login and no disk, for trying things: redis://RELEASE-valkey.NAMESPACE.svc:6379
valkey:
  enabled: false
  image: valkey/valkey:9
  maxMemory: 1gb

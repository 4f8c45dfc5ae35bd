# For a Prometheus that the Prometheus Operator does not run. It needs the right to list and watch
# pods. Load charts/kvseal/monitoring/rules.yaml beside this.
scrape_configs:
  - job_name: kvseal-operator
    honor_labels: true
    kubernetes_sd_configs:
      - role: pod
        selectors: [{role: pod, label: app.kubernetes.io/name=kvseal-operator}]
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_port_name], regex: metrics, action: keep}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}
      - {source_labels: [__meta_kubernetes_pod_uid], target_label: __param_token}

  - job_name: kvseal-models
    kubernetes_sd_configs:
      - role: pod
        selectors: [{role: pod, label: kvseal.io/name}]
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_port_name], regex: admin, action: keep}
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}
      - {source_labels: [__meta_kubernetes_pod_label_kvseal_io_name], target_label: resource}
      - source_labels: [__meta_kubernetes_pod_annotation_kvseal_io_admin_token]
        target_label: __param_token

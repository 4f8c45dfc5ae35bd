# A plain Prometheus rule file. It needs the labels `namespace`, `resource` and `pod`, which the
# chart's monitors and examples/prometheus give to the pods' series.
groups:
  - name: kvseal.isolation
    rules:
      - record: kvseal:rejects:total
        expr: sum by (namespace, resource, pod, tenant) ({__name__=~"kv_reject_.+_total"})

      # A tenant's counters appear when a pod first meets it, so one may be above 0 at its first
      # scrape, where `increase` sees nothing.
      - alert: KvsealEntryRejected
        expr: |
          increase(kvseal:rejects:total[15m]) > 0
          or (kvseal:rejects:total > 0 unless kvseal:rejects:total offset 15m)
        labels: {severity: critical}
        annotations:
          summary: "Pod {{ $labels.pod }} read a forged, damaged or misplaced entry of tenant {{ $labels.tenant }}."
          description: A pod read a forged, damaged or misplaced entry in the last 15 minutes.
          runbook_url: docs/runbooks.md#suspected-bleed

      # It fires until the pod is replaced, because the pod is out of service until then.
      - alert: KvsealLedgerViolation
        expr: sum by (namespace, resource, pod) (kvseal_violations_total) > 0
        labels: {severity: critical}
        annotations:
          summary: "Pod {{ $labels.pod }} stopped a request that was about to use another boundary's block."
          description: A pod has stopped a request for a block that was not its own.
          runbook_url: docs/runbooks.md#suspected-bleed

      # Any other fault: of the scheduled self-test, or a zeroed block that did not read as zero.
      - alert: KvsealSelfTestFailed
        expr: |
          max by (namespace, resource, pod) (kvseal_engine_fault) > 0
          unless sum by (namespace, resource, pod) (kvseal_violations_total) > 0
        labels: {severity: critical}
        annotations:
          summary: "Pod {{ $labels.pod }} failed its isolation self-test, and takes no requests."
          description: A pod has failed its self-test, or a zeroed block did not read as zero.
          runbook_url: docs/runbooks.md#suspected-bleed

      # A run that cannot tell is no fault, so nothing else shows a pod whose every run is so.
      - alert: KvsealSelfTestOverdue
        expr: |
          time() - max by (namespace, resource, pod) (
            kvseal_self_test_last_pass_timestamp_seconds > 0
          ) > 3600
          unless max by (namespace, resource, pod) (kvseal_engine_fault) > 0
        labels: {severity: warning}
        annotations:
          summary: "Pod {{ $labels.pod }} has not completed a self-test for an hour."
          description: No self-test has come to a result for an hour.
          runbook_url: docs/runbooks.md#a-pod-that-lags

      - alert: KvsealScrubLag
        expr: |
          histogram_quantile(0.99,
            sum by (namespace, resource, pod, le) (rate(kvseal_scrub_lag_seconds_bucket[5m]))
          ) > 2
          or (
            sum by (namespace, resource, pod) (min_over_time(kvseal_blocks{state="dirty"}[5m])) > 0
            unless sum by (namespace, resource, pod) (rate(kvseal_blocks_scrubbed_total[5m])) > 0
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Pod {{ $labels.pod }} takes more than 2 s to zero the blocks that it has freed."
          description: Zeroing has taken over 2 s, or has stood still, for 10 minutes.
          runbook_url: docs/runbooks.md#a-pod-that-lags

  - name: kvseal.store
    rules:
      - alert: KvsealTtlAbovePolicy
        expr: sum by (namespace, resource) (increase(kvseal_store_ttl_above_policy_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The store of {{ $labels.resource }} holds entries that would outlast cache.ttl."
          description: >-
            An entry was hit that had no TTL, or one above `cache.ttl`. A report finds those that
            nobody reads.
          runbook_url: docs/runbooks.md#entries-that-live-too-long

      - alert: KvsealStoreDown
        expr: |
          sum by (namespace, resource) (rate(kv_miss_total{reason="store_fault"}[5m])) > 0
          or sum by (namespace, resource) (
            rate(kvseal_store_dropped_writes_total{reason="store_fault"}[5m])
          ) > 0
        for: 6m # longer than the window, so that one fault is not enough
        labels: {severity: warning}
        annotations:
          summary: "The pods of {{ $labels.resource }} cannot use their store, and recompute instead."
          description: Reads or writes have kept failing for some minutes.
          runbook_url: docs/runbooks.md#store-outage

      - record: kvseal:prompt_tokens:rate15m
        expr: sum by (namespace, resource) (rate(kvseal_prompt_tokens_total[15m]))
      - record: kvseal:cached_tokens:rate15m
        expr: sum by (namespace, resource) (rate(kvseal_prompt_tokens_total{tier!="none"}[15m]))

      # A rollout starts cold, and is warm again well within the half hour.
      - alert: KvsealHitRatioCollapsed
        expr: |
          kvseal:cached_tokens:rate15m / (kvseal:prompt_tokens:rate15m > 100)
          < 0.25 * (
            sum_over_time(kvseal:cached_tokens:rate15m[6h] offset 1h)
            / sum_over_time(kvseal:prompt_tokens:rate15m[6h] offset 1h) > 0.1
          )
          unless on (namespace, resource) kvseal_resource_cache_enabled == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The hit ratio of {{ $labels.resource }} is under a quarter of what it was."
          description: For 30 minutes, the ratio has been under a quarter of the last six hours'.
          runbook_url: docs/runbooks.md#hit-ratio-collapsed

  - name: kvseal.routing
    rules:
      # Two may be of two revisions, and rightly apart. A gate that does not route has no count.
      - alert: KvsealReplicasApart
        expr: |
          count by (namespace, resource) (
            kvseal_gate_siblings == 0 and on (namespace, pod) kvseal_gate_engine_up == 1
          ) > 2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The gates of {{ $labels.resource }} cannot find each other, so conversations miss their caches."
          description: >-
            For 15 minutes, three or more ready replicas have each seen no sibling. Not with
            `gate.routing: None`.
          runbook_url: docs/runbooks.md#hit-ratio-collapsed

  - name: kvseal.lifecycle
    rules:
      - alert: KvsealRotationOverdue
        expr: |
          time() - max by (namespace, resource) (kvseal_resource_rotation_due_timestamp_seconds) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The key of {{ $labels.resource }} is older than keys.rotateEvery."
          description: >-
            The key is 15 minutes past `keys.rotateEvery`. Not for a secret manager's key.
          runbook_url: docs/runbooks.md#a-resource-that-is-stuck

      - alert: KvsealPurgeFailing
        expr: max by (namespace, resource) (kvseal_resource_purges_failing) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A purge of {{ $labels.resource }} keeps failing."
          description: A purge has been retrying for 10 minutes.
          runbook_url: docs/runbooks.md#store-outage

      # This series outlasts the resource, which may be gone by the time that its purge ends.
      - alert: KvsealPurgeUnverified
        expr: |
          time() - max by (namespace, resource) (
            max_over_time(kvseal_operator_purge_unverified_timestamp_seconds[1h])
          ) < 3600
        labels: {severity: critical}
        annotations:
          summary: "A purge of {{ $labels.resource }} ended without proof that the state is gone."
          description: >-
            A purge of the resource ended unverified in the last hour, even if the resource has
            since gone.
          runbook_url: docs/runbooks.md#purge-drill

      - alert: KvsealPolicyStale
        expr: max by (namespace, resource) (kvseal_resource_unconfirmed_pods) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "A pod of {{ $labels.resource }} has not confirmed the policy or the kill switch."
          description: A pod has not confirmed the policy for 3 minutes.
          runbook_url: docs/runbooks.md#a-pod-that-lags

      - alert: KvsealCacheLeftOff
        expr: |
          max by (namespace, resource) (kvseal_resource_cache_enabled) == 0
          or max by (namespace, resource) (kvseal_resource_tenants_off) > 0
        for: 4h
        labels: {severity: warning}
        annotations:
          summary: "Caching for {{ $labels.resource }}, or for one of its tenants, is still off."
          description: >-
            The kill switch has kept caching off for 4 hours. A tenant's own cache setting in the
            spec does not count.
          runbook_url: docs/runbooks.md#turning-caching-back-on

      - alert: KvsealResourceStalled
        expr: max by (namespace, resource, reason) (kvseal_resource_state{condition="Stalled"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.resource }} needs a person: {{ $labels.reason }}."
          description: A resource has been `Stalled` for 15 minutes.
          runbook_url: docs/runbooks.md#a-resource-that-is-stuck

      - alert: KvsealReconcileFailing
        expr: sum(rate(kvseal_operator_reconciles_total{result="error"}[5m])) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: The operator keeps failing on a resource, which its log names.
          description: Reconciles have kept failing for 15 minutes.
          runbook_url: docs/runbooks.md#a-resource-that-is-stuck

      # Without it, the other alerts of this group are silent.
      - alert: KvsealOperatorDown
        expr: absent(max(kvseal_operator_leader) == 1)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: No kvseal operator is acting, so nothing rotates and nothing is purged.
          description: No operator has acted for 10 minutes.
          runbook_url: docs/runbooks.md#a-resource-that-is-stuck

apiVersion: source.toolkit.fluxcd.io/v1
kind: GitRepository
metadata:
  name: kvseal
  namespace: flux-system
spec:
  url: https://git.example.com/platform/kvseal.git
  ref: {branch: main}
  interval: 5m
---
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata:
  name: kvseal
  namespace: flux-system
spec:
  releaseName: kvseal
  targetNamespace: kvseal-system
  install: {createNamespace: true}
  interval: 30m
  chart:
    spec:
      chart: charts/kvseal
      sourceRef: {kind: GitRepository, name: kvseal}
  values:
    image: {repository: registry.example.com/kvseal}
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: chat
  namespace: flux-system
spec:
  sourceRef: {kind: GitRepository, name: kvseal}
  path: examples/kustomize/production
  targetNamespace: chat
  prune: true
  interval: 10m
  # Until the chart has installed the CRDs, the apply fails and is tried again.
  retryInterval: 1m
  # Flux reads the resource's conditions as they are. Allow for measuring and loading the model.
  # It waits through a held canary too.
  wait: true
  timeout: 30m

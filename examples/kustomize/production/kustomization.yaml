# If you generate Secrets, set disableNameSuffixHash: Kustomize does not rewrite `secretName`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base, external-secrets.yaml]
patches:
  - path: chat.yaml

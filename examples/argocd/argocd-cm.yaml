# Teaches Argo CD to read both resources' conditions. A held canary shows as Suspended.
#   kubectl -n argocd patch configmap argocd-cm --patch-file examples/argocd/argocd-cm.yaml
data:
  resource.customizations.health.kvseal.io_SecureInferenceDeployment: &health |
    local status = obj.status or {}
    if status.observedGeneration == obj.metadata.generation then
      local health = {Ready = "Healthy", Reconciling = "Progressing", Stalled = "Degraded"}
      for _, condition in ipairs(status.conditions or {}) do
        if condition.status == "True" and health[condition.type] then
          local held = condition.reason == "CanaryHeld"
          return {
            status = held and "Suspended" or health[condition.type],
            message = condition.message,
          }
        end
      end
    end
    return {status = "Progressing", message = "waiting for the operator"}
  resource.customizations.health.kvseal.io_CachePurge: *health

"""A node that runs each pod's containers as local processes. It knows nothing about kvseal.

It follows a kubelet where a pod could tell the difference, and refuses what it does not support.
It has init containers, probes, volumes, Services and logs. It lacks sidecars, exec probes,
`kubectl exec`, `port-forward`, file ownership, seccomp, resource limits and NetworkPolicies.
"""

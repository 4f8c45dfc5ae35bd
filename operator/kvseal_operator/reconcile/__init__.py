"""Observe, decide, act: once for each change, and again when a plan asks.

A step that is owed, such as a purge, goes into status in the same write as its cause. So the
operator can be killed after any write, and finishes the job when it returns.

What makes a revision is in a pod's env. The keyring and the policy are mounted. After changing
them, the operator touches each pod's annotation, which makes its kubelet refresh the mounts at
once, and asks each gate what it has loaded.
"""

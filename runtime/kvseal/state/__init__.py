"""What is in an engine's memory, and whose it is. It imports no engine.

An engine's cache is a list of `pools`. In its scheduler, the `supervisor` keeps the `ledger` and
makes a `plan` for each step. On every rank, a `guard` carries the plan out with the `scrubber`,
checks what the kernels are about to read, and confirms the step through `acks`.
"""

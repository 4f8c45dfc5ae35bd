"""Moves blocks between an engine's pools and the sealed store. It imports no engine.

The `planner`, in the scheduler, decides what to load and save, within a `budget` that favours the
`conversations` that come back. On each rank, a `mover` copies blocks by their `layout` through a
`channel` to the `store`. An engine that plans and copies for itself uses the budget, `staging` and
the store alone.
"""

"""Keeps tenants' grammars from stopping an engine, and from showing in each other's timing.

In the API process, `middleware` has each new grammar tried first (`verdicts`), in a capped child
(`fork_server`) that runs the engine's own code (`rehearsal`, `trial`). In the scheduler,
`compiling` keeps what it compiles by boundary (`cache`), and `pace` watches what each step costs.
"""

# test_live.py runs those, once for each engine.
collect_ignore = ["live", "on_cluster"]

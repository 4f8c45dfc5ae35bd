# test_live.py runs those, in a network of their own.
collect_ignore = ["live"]

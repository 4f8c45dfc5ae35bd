"""Real engines on two nodes. test_live.py runs these in a network of their own."""

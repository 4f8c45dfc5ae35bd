"""`engine.nodes: 2` on the dev cluster, with a real engine and a real Redis. test_live.py runs it.

One cluster serves all. The operator's tests come first. It then stops, and the conformance suite
takes the pods that it made.
"""

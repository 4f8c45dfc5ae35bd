"""A cluster in memory. The operator's own reconciler and kubectl plugin run on it, in no time.

It shows what the operator decides, and in which order it writes. It checks no schema and no
right, and its pods are no processes: those need the dev cluster.
"""

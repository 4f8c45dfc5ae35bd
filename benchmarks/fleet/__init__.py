"""What routing and the write budget gain on several replicas, and what the hop costs."""


def rows(seconds, trace):
    # Here, so that a part which runs alone does not import the others.
    from benchmarks import hop
    from benchmarks.fleet import budget, first_token, placement, routers

    for part in (placement, budget, routers):
        yield from part.rows(seconds, trace)
    for part in (first_token, hop):
        yield from part.rows(seconds)

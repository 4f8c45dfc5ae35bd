"""The gate's sockets. A `listener` accepts each `connection`, and a `pool` caps how many stay."""

"""Serving each request on the replica that holds its conversation's cache."""

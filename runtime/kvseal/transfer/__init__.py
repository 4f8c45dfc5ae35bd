"""Moves blocks between an engine's pools and the sealed store. It imports no engine."""

"""The integrations, one for each engine. All knowledge of an engine's insides stays in its own.

To add one, read `contract`.
"""

"""Tests that need vLLM's own classes, and so run in the engine's Python. No model is loaded.

../test_inside.py runs pytest there, on every file of this folder. A test that takes the fixture
`asynchronous` runs with each of vLLM's two schedulers.
"""

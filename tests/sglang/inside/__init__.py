"""Tests that need SGLang's own classes, and so run in the engine's Python. No model is loaded.

../test_inside.py runs pytest there, on every file of this folder. conftest.py has the cores.
"""

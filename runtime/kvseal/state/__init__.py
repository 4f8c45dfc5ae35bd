"""Whose each block of an engine's KV pool is, and zeroing it in between. It knows no engine.

The scheduler keeps the `ledger`, which gives `orders` for each step. On every rank a `sentry`
carries them out with the `scrubber`, checks the block `tables`, and answers on the `board`.
What comes of it goes into the scheduler's `report`.
"""

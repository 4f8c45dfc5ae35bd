"""A vLLM plugin, for the tests alone: does what FORKING and PATIENT of flavour.py ask."""

import os


def register():
    if os.environ.get("FORK_CHILDREN"):
        from vllm import envs

        # vLLM's own setting, which its CPU platform would override.
        envs.environment_variables["VLLM_WORKER_MULTIPROC_METHOD"] = lambda: "fork"
    if seconds := os.environ.get("STORE_PATIENCE"):
        from kvseal.transfer import mover, planner

        planner.LOOKUP_SECONDS = mover.STALL_SECONDS = int(seconds)
        planner.REST_SECONDS = 0

"""An SGLang plugin, for the tests alone: does what FORKING and PATIENT of flavour.py ask."""

import multiprocessing
import os


def register():
    if os.environ.get("FORK_CHILDREN"):
        choose = multiprocessing.set_start_method
        multiprocessing.set_start_method = lambda *_, **__: choose("fork", force=True)
    if seconds := os.environ.get("STORE_PATIENCE"):
        from sglang.srt.managers.scheduler import Scheduler

        initialize = Scheduler.init_startup_timing_summary

        def initialize_patiently(scheduler):
            initialize(scheduler)
            assert scheduler.tree_cache.prefetch_timeout_base == 1
            scheduler.tree_cache.prefetch_timeout_base = int(seconds)

        Scheduler.init_startup_timing_summary = initialize_patiently

"""`python -m tests.conformance.inside_main REPORT ARGS`: pytest, with its events in REPORT."""

import gc
import json
import os
import sys
from pathlib import Path

import pytest


class Report:
    """Each event is written at once, so that a crash or a fork loses none."""

    def __init__(self, path):
        self._path = path

    def pytest_collection_finish(self, session):
        for item in session.items:
            self._write(item.nodeid, "collected")
        gc.freeze()
        gc.enable()

    def pytest_runtest_logreport(self, report):
        self._write(report.nodeid, f"{report.when} {report.outcome}")

    def _write(self, *event):
        with self._path.open("a") as file:
            print(json.dumps(event), file=file)


if __name__ == "__main__":
    # Until the tests are collected: importing an engine makes millions of objects, and frees few.
    gc.disable()
    status = pytest.main(sys.argv[2:], plugins=[Report(Path(sys.argv[1]))])
    sys.stdout.flush()
    # An engine's threads never end by themselves.
    os._exit(status)

"""Lets a test install a redaction, which in an engine lasts as long as the process."""

import contextlib
import logging
import os
import warnings
from unittest import mock

from kvseal.engines.launch import logs


@contextlib.contextmanager
def undone():
    factory = logging.getLogRecordFactory()
    with (
        mock.patch.object(logs, "_redaction", None),
        mock.patch.object(warnings, "formatwarning", warnings.formatwarning),
        mock.patch.dict(os.environ),
    ):
        try:
            yield
        finally:
            logging.setLogRecordFactory(factory)

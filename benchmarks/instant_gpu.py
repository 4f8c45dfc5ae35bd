"""A GPU that does nothing that it is asked. What is left to time is kvseal's own code."""

import contextlib
import os
import sys
from unittest import mock

import torch

from kvseal.state import device
from kvseal.state.kernels import choice


class InstantGpu(device.Device):
    queues = runs_triton = True

    def launch(self, kernel, *args):
        pass

    def copy(self, target, source):
        pass

    def buffer(self, *shape):
        return super().buffer(*shape).fill_(0xFF)  # so every answer reads as sound


@contextlib.contextmanager
def installed():
    """A guard that is made within it takes a GPU's path, with Triton's kernels."""
    sys.path.append(os.environ["TRITON_PACKAGE"])
    gpu = InstantGpu(torch.device("cpu"))
    with mock.patch.object(device, "at", return_value=gpu), mock.patch.object(choice, "proof"):
        yield

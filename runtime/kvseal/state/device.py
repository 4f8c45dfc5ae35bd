"""Streams, events and copies: the only code that knows a GPU from a CPU.

All of kvseal's work on a device goes through `launch` and `copy`, so that tests can put a simulated
device here, hold its streams back, and count.
"""

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Numbers = NDArray[np.int64]
# Each call gives a context, in which the calling thread's work goes to that stream.
Stream = Callable[[], contextlib.AbstractContextManager[object]]


class Event(Protocol):
    """A place in a stream."""

    def query(self) -> bool:
        """Whether the device has got there."""

    def synchronize(self) -> None:
        """Sleep until it has. Never call it on the model's thread."""


class Passed:
    """An event that needs no waiting for."""

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class Device:
    """A CPU, which does all that it is asked at once. Only the last two methods wait for a GPU."""

    queues = False
    """Whether work is only queued, so that reading its result would be a wait."""
    runs_triton = _pins = False

    def __init__(self, place: torch.device) -> None:
        self.place = place

    def buffer(self, *shape: int) -> Tensor:
        """Bytes on the device."""
        with torch.inference_mode(False):  # or only code in that mode could write it
            return torch.empty(shape, dtype=torch.uint8, device=self.place)

    def host_buffer(self, *shape: int) -> Tensor:
        """Bytes on the host. They are pinned, or a copy would wait for all that its stream has."""
        with torch.inference_mode(False):
            return torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=self._pins)

    def host_words(self, count: int) -> tuple[Tensor, memoryview]:
        """Whole numbers on the host, pinned, and the same memory for Python to write."""
        words = self.host_buffer(8 * count)
        return words.view(torch.int64), words.numpy().data.cast("q")

    def upload(self, numbers: object) -> Tensor:
        """A copy of these whole numbers on the device, for work on the current stream."""
        return torch.from_numpy(np.array(numbers, dtype=np.int64))

    def launch(self, kernel: Callable[..., object], *args: object) -> None:
        kernel(*args)

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def mark(self) -> Event:
        """The end of what is on the current stream now."""
        return Passed()

    def follow(self, event: Event) -> None:
        """Hold the current stream, and not the host, until the event has passed."""

    def side_stream(self) -> Stream:
        """A new stream, on which work does not wait for the model's."""
        return contextlib.nullcontext

    def threads(self, count: int, name: str) -> ThreadPoolExecutor:
        """Threads that may use this device."""
        return ThreadPoolExecutor(count, name)

    def download(self, numbers: Tensor) -> Numbers:
        """A copy on the host. It waits for the current stream."""
        return numbers.numpy()

    def synchronize(self) -> None:
        """Wait for every stream. Call it only at a start or a stop."""


class Accelerator(Device):
    queues = _pins = True

    def __init__(self, place: torch.device) -> None:
        self._torch: Any = torch.get_device_module(place)
        index = self._torch.current_device() if place.index is None else place.index
        super().__init__(torch.device(place.type, index))
        self.runs_triton = is_cuda = place.type == "cuda"
        # Without this, a thread that waits for an event spins.
        self._event_options = {"blocking": True} if is_cuda else {}

    def upload(self, numbers: object) -> Tensor:
        return super().upload(numbers).pin_memory().to(self.place, non_blocking=True)

    def mark(self) -> Event:
        event: Event = self._torch.Event(**self._event_options)
        self._torch.current_stream(self.place).record_event(event)
        return event

    def follow(self, event: Event) -> None:
        self._torch.current_stream(self.place).wait_event(event)

    def side_stream(self) -> Stream:
        # Torch hands out a few streams of each priority in turn, and the model's has the usual one.
        return functools.partial(self._torch.stream, self._torch.Stream(self.place, priority=-1))

    def threads(self, count: int, name: str) -> ThreadPoolExecutor:
        # A new thread is on the first device, and would take memory there for a context.
        return ThreadPoolExecutor(count, name, self._torch.set_device, (self.place,))

    def download(self, numbers: Tensor) -> Numbers:
        copy = torch.empty(numbers.shape, dtype=numbers.dtype, device="cpu", pin_memory=True)
        self.copy(copy, numbers)
        self.mark().synchronize()
        return copy.numpy()

    def synchronize(self) -> None:
        self._torch.synchronize(self.place)


@functools.cache
def at(place: torch.device) -> Device:
    return Device(place) if place.type == "cpu" else Accelerator(place)

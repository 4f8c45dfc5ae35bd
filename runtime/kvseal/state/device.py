"""Streams, events and copies: the only code that knows a GPU from a CPU."""

import contextlib
import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


class Device:
    """A CPU, which does all that it is asked at once. No method makes the host wait for a GPU."""

    queues = False
    """Whether work is only queued, so that reading its result would be a wait."""

    def __init__(self, place: torch.device) -> None:
        self.place = place

    def host_buffer(self, *shape: int) -> Tensor:
        """Bytes on the host that copies can go to and come from."""
        with torch.inference_mode(False):  # or another thread could not zero it
            return torch.empty(shape, dtype=torch.uint8, pin_memory=self._pins)

    def upload(self, numbers: object) -> Tensor:
        """A copy of these whole numbers on the device."""
        tensor = torch.from_numpy(np.array(numbers, dtype=np.int64))
        return tensor.pin_memory().to(self.place, non_blocking=True) if self._pins else tensor

    def mark(self) -> Callable[[], None]:
        """A function, for another thread, that waits for all that is on the current stream now."""
        return lambda: None

    def side_stream(self) -> contextlib.AbstractContextManager[object]:
        """A new stream, on which work does not wait for the model's."""
        return contextlib.nullcontext()

    def synchronize(self) -> None:
        """The exception: it waits for every stream. Call it only at a start or a stop."""

    @property
    def _pins(self) -> bool:
        """A copy from memory that is not pinned would wait for all that the stream has to do."""
        return self.place.type != "cpu"


class Accelerator(Device):
    queues = True

    def mark(self) -> Callable[[], None]:
        return torch.accelerator.current_stream(self.place).record_event().synchronize

    def side_stream(self) -> contextlib.AbstractContextManager[object]:
        torch.accelerator.set_device_index(self.place)
        return torch.Stream(self.place)

    def synchronize(self) -> None:
        torch.accelerator.synchronize(self.place)


@functools.cache
def at(place: torch.device) -> Device:
    return Device(place) if place.type == "cpu" else Accelerator(place)

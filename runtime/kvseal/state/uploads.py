"""A step's uploads, through buffers that are used again: new tensors are slow to make."""

from array import array
from collections import defaultdict, deque
from collections.abc import Iterable

import torch

from kvseal.state.device import Device, Event, Numbers, Passed

# A buffer of more words is not kept, since the engine has set no memory aside for it.
LARGEST_KEPT = 1 << 15


class Upload:
    """Whole numbers on the device, and the pinned memory that they came from.

    Its last use is one call of `download` or `release`, on any thread.
    """

    __slots__ = ("_device", "_idle", "done", "host", "on_device", "words")
    done: Event

    def __init__(self, device: Device, size: int, idle: deque["Upload"]) -> None:
        with torch.inference_mode(False):  # or only code in that mode could write them
            self.host, self.words = device.host_words(size)
            self.on_device = device.buffer(8 * size).view(torch.int64)
        self._device, self._idle = device, idle

    def download(self, start: int, stop: int) -> Numbers:
        """What a kernel has left in a part of it."""
        numbers = self._device.download(self.on_device[start:stop]).copy()
        self.release(Passed())
        return numbers

    def release(self, done: Event) -> None:
        if len(self.words) <= LARGEST_KEPT:
            self.done = done
            self._idle.append(self)


class Uploads:
    """For one thread."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._idle: defaultdict[int, deque[Upload]] = defaultdict(deque)

    def upload(self, numbers: "array[int]", more: Iterable[int] = ()) -> Upload:
        """Both, one after the other, for work on the current stream."""
        start, rest = len(numbers), array("q", more)
        stop = start + len(rest)
        idle = self._idle[size := 1 << stop.bit_length()]
        is_ready = idle and idle[0].done.query()
        upload = idle.popleft() if is_ready else Upload(self._device, size, idle)
        upload.words[:start], upload.words[start:stop] = numbers, rest
        self._device.copy(upload.on_device, upload.host)
        return upload

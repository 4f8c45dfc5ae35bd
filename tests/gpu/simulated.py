"""A GPU in all but speed, on CPU tensors: work waits in streams, and a test can hold any of them.

An engine's Python imports this too.
"""

import contextlib
import functools
import sys
import threading
from collections import Counter, deque
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from kvseal.state import device

PATIENCE_SECONDS = 60
# On a GPU, each of these makes the host wait.
READS = {"tolist", "numpy", "cpu", "item", "nonzero", "equal", "unique", "__bool__", "__int__"}


class Event:
    def __init__(self, gpu):
        self._gpu, self._passed = gpu, threading.Event()

    def query(self):
        return self._passed.is_set()

    def synchronize(self):
        self._gpu.count("waits")
        assert self._passed.wait(PATIENCE_SECONDS), "the stream never got there"

    def open(self):
        """Let a stream that was paused here go on."""
        self._passed.set()
        self._gpu.run()


class SimulatedGpu(device.Device):
    """Each stream runs as far as it can at once. The thread that makes it is the model's."""

    queues = True

    def __init__(self, triton=False):
        super().__init__(torch.device("cpu"))
        self.runs_triton = triton
        self.model, self.sides = deque(), []
        self.counts = Counter()
        """What the model's thread has asked for."""
        self.buffers = []
        self._model_thread, self._local = threading.current_thread(), threading.local()
        self._lock = threading.RLock()

    def installed(self):
        return mock.patch.object(device, "at", return_value=self)

    def pause(self, *streams):
        """Hold these streams where they are now, until the result is opened."""
        gate = Event(self)
        for stream in streams:
            stream.append(gate)
        return gate

    @contextlib.contextmanager
    def stall(self):
        """Hold the current stream."""
        pause = self.pause(self._current)
        try:
            yield
        finally:
            pause.open()

    @contextlib.contextmanager
    def watched(self, is_on_host=lambda _: False):
        """Count afresh, and count too what kvseal does with tensors behind the device's back."""
        self.counts.clear()
        with _Reads(self, is_on_host), _Operations(self):
            yield self.counts

    def count(self, what, many=1):
        if threading.current_thread() is self._model_thread and many:
            self.counts[what] += many

    def run(self):
        with self._lock, self._own_work():
            while ready := [one for one in (*self.sides, self.model) if one and _is_ready(one[0])]:
                if callable(work := ready[0].popleft()):
                    work()

    # The interface

    def buffer(self, *shape):
        with self._own_work():
            self.buffers.append(made := super().buffer(*shape).zero_())
        return made

    def host_buffer(self, *shape):
        with self._own_work():
            self.buffers.append(made := super().host_buffer(*shape).zero_())
        return made

    def host_words(self, count):
        with self._own_work():
            return super().host_words(count)

    def upload(self, numbers):
        with self._own_work():
            made = super().upload(numbers)
        self.count("uploads")
        self.count("bytes", made.nbytes)
        return made

    def launch(self, kernel, *args):
        self.count("launches" if self._current is self.model else "side launches")
        self._queue(functools.partial(kernel, *args))

    def copy(self, target, source):
        self.count("copies" if self._current is self.model else "side copies")
        self.count("bytes", source.nbytes * (self._current is self.model))
        self._queue(functools.partial(target.copy_, source))

    def mark(self):
        self._queue((event := Event(self))._passed.set)
        return event

    def follow(self, event):
        self._queue(event)

    def side_stream(self):
        self.sides.append(stream := deque())
        return functools.partial(_setting, self._local, "stream", stream)

    def download(self, numbers):
        self.mark().synchronize()
        return numbers.numpy()

    def synchronize(self):
        self.count("waits")
        assert not any((self.model, *self.sides)), "it would wait for a stream that is paused"

    @property
    def _current(self):
        stream = getattr(self._local, "stream", None)
        return self.model if stream is None else stream

    @property
    def _is_watching(self):
        return not getattr(self._local, "is_own", False)

    def _own_work(self):
        return _setting(self._local, "is_own", True)

    def _queue(self, work):
        self._current.append(work)
        self.run()


def _is_ready(work):
    return callable(work) or work.query()


@contextlib.contextmanager
def _setting(local, name, value):
    before = getattr(local, name, None)
    setattr(local, name, value)
    try:
        yield
    finally:
        setattr(local, name, before)


def _is_kvseals():
    """Whether the nearest caller outside torch and this file is. A mode only passes a call on."""
    frame = sys._getframe()
    while (module := frame.f_globals["__name__"]) == __name__ or module.split(".")[0] == "torch":
        frame = frame.f_back
    return module.startswith("kvseal.") and frame.f_code.co_name != "__torch_function__"


class _Reads(TorchFunctionMode):
    def __init__(self, gpu, is_on_host):
        super().__init__()
        self._gpu, self._is_on_host = gpu, is_on_host

    def __torch_function__(self, function, types, args=(), kwargs=None):
        is_read = getattr(function, "__name__", "") in READS and self._gpu._is_watching
        if is_read and _is_kvseals() and not self._is_on_host(args[0]):
            self._gpu.count("waits")
        return function(*args, **kwargs or {})


class _Operations(TorchDispatchMode):
    """A view is no work. Any other operation would be a launch."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # which would be imported for that, and takes seconds

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if self._gpu._is_watching and not operation.is_view and _is_kvseals():
            self._gpu.count("launches")
        return operation(*args, **kwargs or {})

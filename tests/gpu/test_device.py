"""What `Accelerator` asks of torch's CUDA module, which is stood in for with its own signatures."""

from unittest import mock

import pytest
import torch

from kvseal.state.device import Accelerator

PLACE = torch.device("cuda:3")


@pytest.fixture
def cuda():
    module = mock.Mock(spec=torch.cuda)
    for name in ("current_device", "current_stream", "set_device", "stream", "synchronize"):
        setattr(module, name, mock.create_autospec(getattr(torch.cuda, name)))
    module.current_device.return_value = PLACE.index
    module.current_stream.return_value = mock.create_autospec(torch.cuda.Stream, instance=True)
    with mock.patch.object(torch, "get_device_module", return_value=module):
        yield module


def test_a_thread_that_waits_for_an_event_sleeps_and_a_stream_waits_without_the_host(cuda):
    gpu, stream = Accelerator(PLACE), cuda.current_stream.return_value
    gpu.follow(event := gpu.mark())
    cuda.Event.assert_called_once_with(blocking=True)
    assert stream.mock_calls == [mock.call.record_event(event), mock.call.wait_event(event)]
    assert event.mock_calls == cuda.synchronize.mock_calls == []


def test_threads_and_streams_are_on_the_ranks_own_gpu(cuda):
    gpu = Accelerator(torch.device("cuda"))
    with gpu.threads(1, "test") as threads:
        threads.submit(gpu.side_stream()).result()
    cuda.set_device.assert_called_once_with(PLACE)
    cuda.Stream.assert_called_once_with(PLACE, priority=-1)
    cuda.stream.assert_called_once_with(cuda.Stream.return_value)

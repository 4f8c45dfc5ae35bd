"""Buffers for uploads are used again, but never while the device may still need them."""

from array import array

import torch

from kvseal.state import uploads
from kvseal.state.uploads import Uploads


def test_a_buffer_is_not_written_again_until_its_stream_has_passed_its_last_use(gpu):
    pool, seen, pause = Uploads(gpu), [], gpu.pause(gpu.model)
    for number in (1, 2):
        upload = pool.upload(array("q", [number]), [7])
        gpu.launch(lambda words: seen.append(words[:2].tolist()), upload.on_device)
        upload.release(gpu.mark())
    pause.open()
    assert seen == [[1, 7], [2, 7]]


def test_step_after_step_takes_no_new_memory(gpu):
    pool = Uploads(gpu)
    with torch.inference_mode():
        first = pool.upload(array("q", [1, 2])).download(1, 2)
    second = pool.upload(array("q", [3, 4])).download(1, 2)
    assert (first.tolist(), second.tolist(), len(gpu.buffers)) == ([2], [4], 2)


def test_a_large_buffer_is_not_kept(gpu, monkeypatch):
    monkeypatch.setattr(uploads, "LARGEST_KEPT", 2)
    pool = Uploads(gpu)
    (first := pool.upload(array("q", [1, 2]))).download(0, 1)
    assert pool.upload(array("q", [1, 2])) is not first

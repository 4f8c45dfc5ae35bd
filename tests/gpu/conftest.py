import pytest

from tests.state.rig import gpu, one_thread  # noqa: F401


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr("kvseal.transfer.store.BATCH_BYTES", 4096)

import contextlib
import socket

import pytest
from huggingface_hub import close_session, constants

from tests.provenance.hub import Hub


@pytest.fixture
def start_hub(monkeypatch, tmp_path):
    """Starts a hub, and points this process and its children at it. No other host resolves."""
    resolve = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        assert host == "127.0.0.1"
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "no hub cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "no hub home"))
    with contextlib.ExitStack() as stack:

        def start(files, tls=None):
            hub = stack.enter_context(Hub(files, tls))
            monkeypatch.setattr(constants, "ENDPOINT", hub.url)
            files_at = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
            monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files_at)
            monkeypatch.setenv("HF_ENDPOINT", hub.url)
            close_session()
            return hub

        yield start
    close_session()

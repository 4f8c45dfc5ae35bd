"""What a tenant does in these tests."""

import contextlib
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor

from devcluster.demo.asking import long_prompt
from tests.support.processes import eventually


def until(check):
    return eventually(check, timeout=300, interval=0.5)


def new_prompt(words=30):
    """The tiny model takes about eight tokens for a word, so this is several blocks."""
    return f"{secrets.token_hex(8)} {long_prompt(words)}"


def warmed(tenant):
    prompt = new_prompt()
    assert not tenant.ask(prompt).cached_tokens
    assert tenant.ask(prompt).cached_tokens
    return prompt


def saved(steps, tenant, label=""):
    """The serving revision's entries. An engine saves nothing while its store is slow to answer."""
    revision = steps.ready()["revision"]["id"]

    def entries():
        tenant.ask(new_prompt())
        return [entry for entry in steps.entries(revision) if label in entry.key]

    return until(entries)


@contextlib.contextmanager
def traffic(tenant):
    """Requests go on throughout the block, and none may fail."""
    done = threading.Event()

    def send():
        while not done.wait(1):
            tenant.complete("Hello", max_tokens=1)

    with ThreadPoolExecutor(1) as beside:
        sending = beside.submit(send)
        try:
            yield
        finally:
            done.set()
        sending.result()

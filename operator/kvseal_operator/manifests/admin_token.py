"""The token that opens a pod's admin port. Whoever may read the pod may have it."""

import re

from kvseal.core.encoding import keyed_hash
from kvseal.core.keyring import Keyring
from kvseal_operator.api import names
from kvseal_operator.api.names import Object

ENV = "KVSEAL_ADMIN_TOKEN"
# The prefix lets a token be found in any text that might quote one.
PREFIX = "kvseal-admin-"


def derive(ring: Keyring, revision: str) -> str:
    return PREFIX + keyed_hash(ring.identity_key("admin-token"), revision)[:16].hex()


def of_pod(pod: Object) -> str | None:
    """The token to send a pod. It is the pod's own, so one that poses as ours gains nothing."""
    token: str | None = pod["metadata"].get("annotations", {}).get(names.ADMIN_TOKEN)
    return token


def redacted(text: str) -> str:
    """Remove tokens: an HTTP client quotes URLs, and an admission webhook quotes templates."""
    return re.sub(f"{PREFIX}[0-9a-f]{{32}}", "REDACTED", text)

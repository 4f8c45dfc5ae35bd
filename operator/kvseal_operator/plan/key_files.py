"""What the gates will skip in a Secret of keys. No message quotes a line."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from kvseal.gate.identity import key_file
from kvseal.gate.identity.key_folder import names_a_tenant
from kvseal_operator.plan.observed import Observed
from kvseal_operator.plan.plan import Plan

SKIPPED = "KeySkipped"
MAX_SHOWN = 10


def check_key_files(plan: Plan) -> None:
    identity = plan.sid.spec.identity
    name = identity.secret_name
    if identity.jwt or not (name and (secret := plan.observed.named.get(("Secret", name)))):
        return
    entries = sorted(secret.get("data", {})) if identity.api_keys else ["keys"]
    problems = list(_problems(plan.observed, name, entries))
    for problem in problems[:MAX_SHOWN]:
        plan.notice(SKIPPED, f"in the Secret {name}, {problem}")
    if more := problems[MAX_SHOWN:]:
        plan.notice(SKIPPED, f"the Secret {name} has {len(more)} more problems")


def _problems(observed: Observed, secret: str, entries: Iterable[str]) -> Iterator[str]:
    holders = defaultdict[bytes, list[str]](list)
    for entry in entries:
        if not names_a_tenant(entry):
            yield f"entry {entry} is skipped: it is named like a backup or a hidden file; rename it"
            continue
        file = key_file.parse(observed.secret_entry(secret, entry) or b"")
        yield from (f"entry {entry}: {problem}" for problem in file.problems)
        if not (file.digests or file.problems):
            yield f"entry {entry} holds no key"
        for digest in file.digests:
            holders[digest].append(entry)
    for sharing in sorted({tuple(them) for them in holders.values() if len(them) > 1}):
        listed = ", ".join(sharing[:MAX_SHOWN])
        yield f"entries {listed} share a key, so it is refused; give each its own"

"""What a pod is given: stamps in its env, and a keyring and a policy in mounted files."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from kvseal.core.boundary import Provenance
from kvseal.core.errors import ConfigError
from kvseal.core.keyring import Keyring
from kvseal.core.mounted import Mounted
from kvseal.core.policy import Policy


@dataclass(frozen=True)
class Pod:
    provenance: Provenance
    ring: Callable[[], Keyring]
    policy: Callable[[], Policy]
    store_prefix: str
    store_url: str | None = field(repr=False)

    @classmethod
    def from_env(
        cls,
        env: Mapping[str, str] = os.environ,
        *,
        ring: Callable[[], Keyring] | None = None,
        policy: Callable[[], Policy] | None = None,
    ) -> Self:
        """A `ring` or a `policy` stands in for the mounted file."""

        def required(name: str) -> str:
            if not env.get(name):
                raise ConfigError(f"{name} is not set, and a pod cannot serve without it")
            return env[name]

        return cls(
            provenance=Provenance(
                model=required("KVSEAL_MODEL"),
                weights=required("KVSEAL_WEIGHTS_SHA256"),
                tokenizer=required("KVSEAL_TOKENIZER_SHA256"),
                revision=required("KVSEAL_REVISION"),
                region=required("KVSEAL_REGION"),
                zone=env.get("KVSEAL_ZONE") or None,
            ),
            ring=ring or Mounted(Path(required("KVSEAL_KEYRING")), Keyring.loads),
            policy=policy or Mounted(Path(required("KVSEAL_POLICY")), Policy.loads),
            store_prefix=required("KVSEAL_STORE_PREFIX"),
            store_url=env.get("KVSEAL_STORE_URL") or None,
        )

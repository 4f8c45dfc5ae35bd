"""Making a tenant an API key."""

import re
import secrets
from pathlib import Path

from kvseal.core.errors import ConfigError
from kvseal.gate.identity import key_file
from kvseal.gate.identity.key_folder import names_a_tenant

# What a Secret allows as the name of an entry.
TENANT = re.compile(r"[\w.-]{1,253}", re.ASCII)


def new_key() -> str:
    return f"sk-{secrets.token_hex(24)}"


def issue(folder: Path, tenant: str) -> str:
    """Add a new key's digest to the tenant's file. The key itself is kept nowhere."""
    path = folder / tenant
    if not (TENANT.fullmatch(tenant) and names_a_tenant(tenant)):
        raise ConfigError(
            "a tenant's name is letters, digits, '-', '_' and '.', with no '.' first "
            "and no '.bak' or '.orig' last"
        )
    key = new_key()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
        with path.open("r+b") as file:
            data = key_file.with_key(file.read(), key)
            # Never truncated: a gate that read an empty file would end the tenant's requests.
            file.seek(0)
            file.write(data)
    except UnicodeError:
        raise ConfigError(f"this tenant's file in {folder} is not text; save it as UTF-8") from None
    except OSError as error:
        raise ConfigError(f"cannot write a key in {folder}: {error.strerror}") from None
    return key

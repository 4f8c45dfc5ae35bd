"""One tenant's file of API keys, as editors and shells on any system write it."""

import hashlib
import json
import re
from dataclasses import dataclass

# Marks from joined files, zero-width spaces from web pages, and DOS's end of file.
INVISIBLE = re.compile("[\ufeff\u200b\x1a]")
LINE_END = re.compile(r"\r\n|\r|\n")
COMMENT = re.compile(r"(?:^|\s)#.*")
# `sha256sum` prints a dash after the digest of its standard input.
DIGEST = re.compile(r"sha256:\s*([0-9a-f]{64})(?:\s+\*?-)?", re.IGNORECASE)
# Quotes and separators are left out: a line that has them was not meant as one key.
KEY = re.compile(r"""(?:(?!["'`,;])[!-~])+""")
# Less is guessable, or a stray line such as `null`, `{` or a row of dashes.
MIN_LENGTH = 16
MIN_DISTINCT = 5
STRENGTH = f"{MIN_LENGTH} characters or more, {MIN_DISTINCT} of them different"
MAX_LOGGED_PROBLEMS = 100


@dataclass(frozen=True)
class KeyFile:
    """The digests of a file's keys, and what was wrong with its other lines."""

    digests: frozenset[bytes] = frozenset()
    problems: tuple[str, ...] = ()


def digest_of(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def parse(data: bytes) -> KeyFile:
    """Read a file's keys, skipping each bad line. No problem quotes one: it may be nearly a key."""
    text = INVISIBLE.sub("", data.decode(json.detect_encoding(data), errors="replace"))
    digests, problems = set(), []
    for number, line in enumerate(LINE_END.split(text), start=1):
        entry = COMMENT.sub("", line).strip()
        if match := DIGEST.fullmatch(entry):
            digests.add(bytes.fromhex(match[1]))
        elif entry.lower().startswith("sha256:"):
            problems.append(f"line {number} is skipped: 'sha256:' needs 64 hex digits after it")
        elif KEY.fullmatch(entry) and resists_guessing(entry):
            digests.add(digest_of(entry))
        elif KEY.fullmatch(entry):
            problems.append(
                f"line {number} is skipped: a key needs {STRENGTH}; "
                "to use a weaker one, give its sha256: digest"
            )
        elif entry:
            problems.append(
                f"line {number} is skipped: write one key a line, in ASCII, "
                "with no spaces, quotes, commas or semicolons"
            )
    return KeyFile(frozenset(digests), tuple(problems))


def with_key(data: bytes, key: str) -> bytes:
    """The file with one more line, which holds this key's digest."""
    encoding = json.detect_encoding(data)
    text = data.decode(encoding, errors="surrogateescape")
    if text and not text.endswith("\n"):
        text += "\n"
    return f"{text}sha256:{digest_of(key).hex()}\n".encode(encoding, errors="surrogateescape")


def resists_guessing(key: str) -> bool:
    return len(key) >= MIN_LENGTH and len(set(key)) >= MIN_DISTINCT

"""One tenant's file of API keys, as editors and shells on any system write it."""

import codecs
import hashlib
import re
from dataclasses import dataclass

# UTF-32 first: its little-endian mark begins with UTF-16's.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
# Marks from joined files, zero-width spaces from web pages, and DOS's end of file.
INVISIBLE = re.compile("[\ufeff\u200b\x1a]")
LINE_END = re.compile(r"\r\n|\r|\n")
COMMENT = re.compile(r"(?:^|\s)#.*")
# `sha256sum` prints a dash after the digest of its standard input.
DIGEST = re.compile(r"sha256:\s*([0-9a-f]{64})(?:\s+\*?-)?", re.IGNORECASE)
# Quotes and separators are left out: a line that has them was not meant as one key.
KEY = re.compile(r"""(?:(?!["'`,;])[!-~])+""")
# Less is guessable, or a stray line such as `null`, `{` or a row of dashes.
LEAST_LENGTH = 16
LEAST_DISTINCT = 5
STRENGTH = f"{LEAST_LENGTH} characters or more, {LEAST_DISTINCT} of them different"


@dataclass(frozen=True)
class KeyFile:
    digests: frozenset[bytes] = frozenset()
    problems: tuple[str, ...] = ()


def digest_of(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def parse(data: bytes) -> KeyFile:
    """A bad line costs only itself. No problem quotes its line, which may be nearly a key."""
    text = INVISIBLE.sub("", data.decode(_encoding(data), errors="replace"))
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


def addition(data: bytes, key: str) -> bytes:
    """What to append to a file so that it has this key too."""
    encoding = _encoding(data)
    break_first = "\n" if data and not data.endswith("\n".encode(encoding)) else ""
    return f"{break_first}sha256:{digest_of(key).hex()}\n".encode(encoding)


def resists_guessing(key: str) -> bool:
    return len(key) >= LEAST_LENGTH and len(set(key)) >= LEAST_DISTINCT


def _encoding(data: bytes) -> str:
    return next((name for mark, name in MARKS.items() if data.startswith(mark)), "utf-8")

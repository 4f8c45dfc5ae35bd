"""The commands of a shell script, as far as they can be known without running it."""

import re
import shlex
from collections.abc import Iterator, Mapping

from kvseal.core.errors import ConfigError

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_QUOTED = r"""(?:'[^']*'|"(?:\\.|[^"\\])*")"""
_PART = rf"""\\.|{_QUOTED}|\$\([^)]*\)|[^\s;&|<>'"\\]"""
# A command's end, a space, a comment, a redirection or a word.
# shlex alone would lose a line's end after a comment, and which quotes a `$` stands in.
_TOKEN = re.compile(
    rf"""(?P<end>[;&|\n]) | \s | \#[^\n]* | (?P<placeholder><[\w /-]+>)
    | \d?[<>]+&?[ \t]*(?:{_PART})* | (?P<word>(?:{_PART})+) | (?P<bad>.)""",
    re.DOTALL | re.VERBOSE,
)
_TYPESET = re.compile(
    r"[\N{EN DASH}\N{EM DASH}]|([\w.-]+=)?[\N{LEFT SINGLE QUOTATION MARK}"
    r"\N{LEFT DOUBLE QUOTATION MARK}]"
)
_VARIABLE = r"\$(?P<name>[A-Za-z_]\w*)|\$\{(?P<braced>\w+)(?::?-(?P<default>[^}]*))?\}"


def commands(script: str, env: Mapping[str, str]) -> Iterator[list[str]]:
    """Each command's words. A variable with no known value is left as `$(NAME)`."""
    variables, words = dict(env), list[str]()
    joined = re.sub(r"\\[ \t]*\n", "", re.sub(r"\r\n?", "\n", script))
    for token in _TOKEN.finditer(f"{joined}\n"):
        if token["bad"]:
            raise ConfigError("the command has a quote that is never closed")
        if token["placeholder"]:
            raise ConfigError(f"the command holds the placeholder {token[0]}; fill it in")
        if word := token["word"]:
            if _TYPESET.match(word):
                raise ConfigError("the command has a typeset dash or quote; type a plain one")
            # The value in an assignment is never split.
            words += shlex.split(_expand(word, variables, split=not ASSIGNMENT.match(word)))
        elif token["end"] and words:
            assigned = assignments(words)
            if words[0] == "export" or all(map(ASSIGNMENT.match, words)):
                variables |= assigned
            yield words
            words = []


def assignments(words: list[str]) -> dict[str, str]:
    return {found[1]: found[2] for found in map(ASSIGNMENT.match, words) if found}


def _expand(word: str, variables: Mapping[str, str], *, split: bool) -> str:
    """Put in each variable's value, quoted so that shlex gives it back."""

    def value(found: re.Match[str]) -> str:
        name, default = found["name"] or found["braced"], found["default"]
        known = variables.get(name)
        if default is not None:
            return known or default
        return f"$({name})" if known is None else known

    def within_quotes(found: re.Match[str]) -> str:
        if found[0].startswith("\\"):
            return "$" if found[0] == "\\$" else found[0]
        return re.sub(r'["\\]', r"\\\g<0>", value(found))

    def part(found: re.Match[str]) -> str:
        if found[0].startswith('"'):
            return re.sub(rf"\\.|{_VARIABLE}", within_quotes, found[0])
        if not found[0].startswith("$"):
            return found[0]
        return shlex.join(value(found).split() if split else [value(found)])

    return re.sub(rf"\\.|{_QUOTED}|{_VARIABLE}", part, word, flags=re.DOTALL)

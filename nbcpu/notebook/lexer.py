"""A magic's line, read a word at a time, so that a statement after the flags stays exactly as it was typed."""

from __future__ import annotations

import re

from nbcpu.model.errors import BadValueError

_QUOTED = re.compile(r"""'[^']*'|"(?:[^"\\]|\\.)*\"""")


class Words:
    def __init__(self, line: str) -> None:
        self.rest = line.strip()

    def __bool__(self) -> bool:
        return bool(self.rest) and not self.rest.startswith("#")

    def take_match(self, pattern: str) -> str | None:
        match = re.match(pattern, self.rest)
        if not match:
            return None
        self.rest = self.rest[match.end() :].lstrip()
        return match[0]

    def take(self, *, listing: bool = False) -> str:
        """The next word, with its quotes. A listing goes on over spaces beside a comma and inside brackets."""
        text, end, depth = self.rest, 0, 0
        while end < len(text):
            if text[end] in "'\"":
                quoted = _QUOTED.match(text, end)
                if not quoted:
                    raise BadValueError(f"a quote is not closed in {text!r}")
                end = quoted.end()
                continue
            if text[end].isspace() and not (listing and (depth > 0 or _list_goes_on(text[:end], text[end:]))):
                break
            depth += (text[end] in "([{") - (text[end] in ")]}")
            end += 1
        self.rest = text[end:].lstrip()
        return text[:end]


def _list_goes_on(before: str, after: str) -> bool:
    after = after.lstrip()
    return after.startswith(",") or (before.rstrip().endswith(",") and not re.match(r"--|-o\b|#", after))


def unquote(word: str) -> str:
    """As a shell would, except that a backslash is only special before a quote: Windows paths are full of them."""
    return _QUOTED.sub(lambda quoted: quoted[0][1:-1].replace('\\"', '"'), word)


def unwrap(word: str) -> str:
    """Without quotes around the whole. Those inside stay, since they make Python strings."""
    return unquote(word) if _QUOTED.fullmatch(word) else word

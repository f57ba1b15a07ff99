"""Which flags each magic takes, and their values as typed."""

from __future__ import annotations

import difflib
import keyword
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from nbcpu.model.errors import BadValueError
from nbcpu.model.settings import (
    Settings,
    parse_affinity,
    parse_assignment,
    parse_count,
    parse_variable_name,
    parse_wait,
)
from nbcpu.notebook.lexer import Words, unquote, unwrap

T = TypeVar("T")

_OF_NEW_PROCESS = ("--threads", "--wait", "--affinity", "--env", "--unset", "--allow-writes")
_OF_PROFILE = ("-o", "--quiet", "--interval", *_OF_NEW_PROCESS, "--fresh", "--save")
ACCEPTED = {
    "%cpuprofile": _OF_PROFILE,
    "%%cpuprofile": _OF_PROFILE,
    "%threads": ("-o", "--quiet", "--affinity", "--reset", "--check"),
    "%%threads": ("-o", "--quiet", "--affinity"),
    "%%cputune": ("-o", "--quiet", *_OF_NEW_PROCESS, "--param", "--jobs", "--goal", "--budget"),
}
_SWITCHES = ("--quiet", "--fresh", "--allow-writes", "--reset", "--check")
_LISTINGS = ("--threads", "--wait", "--affinity", "--param")


@dataclass
class Flags:
    given: list[tuple[str, str]] = field(default_factory=list)  # in order; the N of %threads counts as --threads
    statement: str = ""  # what follows the flags of %cpuprofile

    def __contains__(self, flag: str) -> bool:
        return bool(self.all(flag))

    def all(self, flag: str) -> list[str]:
        return [value for name, value in self.given if name == flag]

    def one(self, flag: str, read: Callable[[str], T]) -> T | None:
        values = self.all(flag)
        if len(values) > 1:
            raise BadValueError(f"{flag} takes one value, and got {' and '.join(map(repr, values))}")
        return read(values[0]) if values else None

    @property
    def output(self) -> str | None:
        return self.one("-o", _read_name)

    @property
    def environment(self) -> dict[str, str | None]:
        changes: dict[str, str | None] = {}
        for flag, text in self.given:
            if flag == "--env":
                changes.update([parse_assignment(text)])
            elif flag == "--unset":
                changes[parse_variable_name(text)] = None
        return changes

    @property
    def settings(self) -> Settings:
        return Settings(
            threads=self.one("--threads", lambda text: parse_count(text, "the number of threads")),
            wait=self.one("--wait", parse_wait),
            affinity=self.one("--affinity", parse_affinity),
            env=self.environment,
        )


def read_flags(magic: str, line: str) -> Flags:
    """`magic` is spelt with its % or %%."""
    flags, words = Flags(), Words(line)
    while words:
        if flag := words.take_match(r"(--[A-Za-z][\w-]*|-o)(=|(?=\s|$))"):
            flags.given.append(_read_flag(magic, flag, words))
        elif magic == "%cpuprofile":
            words.take_match(r"--\s")
            flags.statement = words.rest
            break
        elif magic.endswith("%threads") and not re.match(r"-\D", words.rest):
            flags.given.append(("--threads", unquote(words.take())))
        else:
            raise _not_accepted(magic, words.take())
    return flags


def _read_flag(magic: str, typed: str, words: Words) -> tuple[str, str]:
    flag, joined = typed.removesuffix("="), typed.endswith("=")
    if flag not in ACCEPTED[magic]:
        raise _not_accepted(magic, flag)
    if flag in _SWITCHES:
        if joined:
            raise BadValueError(f"{flag} takes no value")
        return flag, ""
    if not words or re.match(r"--[A-Za-z]|-o\b", words.rest):
        raise BadValueError(f"{flag} needs a value; see {magic}?")
    word = words.take(listing=flag in _LISTINGS)
    return flag, unwrap(word) if flag == "--param" else unquote(word)


def _not_accepted(magic: str, word: str) -> BadValueError:
    if not word.startswith("-"):
        return BadValueError(f"{magic} does not understand {word!r}: only flags go on its line, and code below it")
    if others := [other for other, accepted in ACCEPTED.items() if word in accepted]:
        return BadValueError(f"{word} is a flag of {' and '.join(others)}, not of {magic}")
    if close := difflib.get_close_matches(word, ACCEPTED[magic], 1):
        return BadValueError(f"{magic} has no flag {word}. Did you mean {close[0]}?")
    return BadValueError(f"{magic} has no flag {word}. It takes {', '.join(ACCEPTED[magic])}")


def _read_name(text: str) -> str:
    if not text.isidentifier() or keyword.iskeyword(text):
        raise BadValueError(f"-o needs the name of a variable, not {text!r}")
    return text

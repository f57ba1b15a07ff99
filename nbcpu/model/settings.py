"""The settings of a run, and how their values are read from what people type."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from nbcpu.model.cpus import format_cpus, parse_cpus
from nbcpu.model.errors import BadValueError

WAIT_POLICIES = ("default", "active", "passive")
MOST_THREADS = 4096  # libgomp ends the whole process when it cannot start a thread


@dataclass(frozen=True)
class Settings:
    """Asked for, None means "as it is". Read back from a run, None means unknown."""

    threads: int | None = None
    wait: str | None = None
    affinity: str | None = None  # a CPU list, or all, physical, node:N
    env: dict[str, str | None] = field(default_factory=dict)  # None unsets
    params: dict[str, Any] = field(default_factory=dict)
    jobs: int = 1

    @property
    def needs_new_process(self) -> bool:
        return self.wait is not None or bool(self.env)


def parse_count(value: object, what: str, most: int = MOST_THREADS) -> int:
    text = str(value).strip()
    if not re.fullmatch(r"[0-9]{1,9}", text) or not 1 <= int(text) <= most:
        raise BadValueError(f"{what} must be a whole number from 1 to {most}, not {text!r}")
    return int(text)


def parse_positive(value: object, what: str) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = 0.0
    if not 0 < number < float("inf"):
        raise BadValueError(f"{what} must be a number above 0, not {str(value)!r}")
    return number


def parse_interval(milliseconds: object) -> float:
    """The timeline's resolution in seconds."""
    number = parse_positive(str(milliseconds).strip().removesuffix("ms"), "the interval, in milliseconds,")
    if not 1 <= number <= 60_000:
        raise BadValueError(f"the interval must be from 1 to 60000 milliseconds, not {milliseconds}")
    return number / 1000


def parse_wait(value: object) -> str:
    policy = str(value).strip().lower()
    if policy not in WAIT_POLICIES:
        raise BadValueError(f"the wait policy must be default, active or passive, not {str(value)!r}")
    return policy


def parse_affinity(value: object) -> str:
    """The usual spelling of an affinity. Whether a machine has those CPUs is checked when it is resolved."""
    if isinstance(value, list | tuple | set | frozenset | range):
        value = ",".join(map(str, value))
    text = str(value).strip().lower()
    if text in ("all", "physical"):
        return text
    if node := re.fullmatch(r"node\s*:\s*([0-9]{1,9})", text):
        return f"node:{int(node[1])}"
    if not text[:1].isdigit():
        raise BadValueError(f"the affinity must be a CPU list (0-3,8), all, physical or node:N, not {str(value)!r}")
    return format_cpus(parse_cpus(text))


def parse_variable_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name := text.strip()):
        raise BadValueError(f"{text!r} is not the name of an environment variable")
    return name


def parse_assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or "\0" in value:
        raise BadValueError(f"expected NAME=VALUE, not {text!r}")
    return parse_variable_name(name), value

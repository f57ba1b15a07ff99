"""Tells which functions of two runs are the same. Runs in any process.

Between runs, lines move, cells get new file names, and projects and libraries sit in other folders.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from nbcpu.model.call_graph import short_path
from nbcpu.model.call_tree import Code

_BUILD = re.compile(r"(-[0-9a-f]{8})?(\.cpython-[\w-]+|\.abi3)?(\.so|(\.\d+)*\.dylib|\.dll|\.pyd)\b.*")
_CELL_STATEMENT = re.compile(r"<cell line: \d+>")  # what some releases of IPython call <module>

_Key = tuple[str, str | None, tuple[str, ...]]  # the name, the library, and the path from its end


def match(before: Iterable[Code], after: Iterable[Code]) -> tuple[dict[Code, Code], dict[Code, Code]]:
    """For each run, a map from its codes to those that both share, which are the later run's where it has them."""
    full = [{code: _key(code) for code in codes} for codes in (before, after)]
    # As little of a path is compared as tells the namesakes in each run apart. That follows a function that moved
    # to another file, too, but only the user's: libraries have a `forward` in every file.
    namesakes = [_paths_by_name(key for code, key in keys.items() if code.is_users) for keys in full]
    depths: dict[str, int] = {}
    for name in namesakes[0].keys() | namesakes[1].keys():
        sides = [paths.get(name, set()) for paths in namesakes]
        depth = int(any(len(paths) > 1 for paths in sides))
        while any(len({path[:depth] for path in paths}) < len(paths) for paths in sides):
            depth += 1
        depths[name] = depth
    old, new = (
        {code: (name, library, path[: depths[name]] if code.is_users else path) for code, (name, library, path) in keys}
        for keys in (side.items() for side in full)
    )
    shared = {key: replace(code, name=key[0]) for keys in (old, new) for code, key in keys.items()}
    return {code: shared[key] for code, key in old.items()}, {code: shared[key] for code, key in new.items()}


def _key(code: Code) -> _Key:
    path = tuple(reversed(short_path(code.file).split("/"))) if code.file else ()
    name = _CELL_STATEMENT.sub("<module>", code.name)
    return name, code.library and _BUILD.sub("", code.library), path


def _paths_by_name(keys: Iterable[_Key]) -> dict[str, set[tuple[str, ...]]]:
    paths = defaultdict(set)
    for name, _, path in keys:
        paths[name].add(path)
    return paths

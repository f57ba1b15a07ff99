"""What the path of a shared library says. Runs in any process, and takes the paths of any system."""

from __future__ import annotations

import functools
import re


@functools.lru_cache(maxsize=4096)
def is_named(pattern: str, path: str) -> bool:
    """Whether the file's name, in lower case and up to its first dot or dash, is all of `pattern`.

    That is `libgomp` for `/x/libgomp-e985bcbb.so.1`, and `vcomp140` for `C:\\x\\VCOMP140.DLL`. Folders never count.
    """
    return bool(pattern and re.fullmatch(pattern, re.split(r"[-.]", _parts(path)[-1].lower())[0]))


@functools.lru_cache(maxsize=1024)
def library_name(path: str) -> str:
    """The name under which a profile lists a library: `libgomp` for `/x/libgomp-e985bcbb.so.1.0.0`."""
    file = path.rpartition("/")[2]
    return re.sub(r"(-r0)?-[0-9a-f]{8}\b.*|\.(so|cpython|abi3)\b.*", "", file) or "generated code"


def package_of(path: str | None) -> str | None:
    """The installed Python package that brought a library: `numpy` for `.../site-packages/numpy.libs/x.so`."""
    folders = _parts(path or "")[:-1]
    roots = [index for index, folder in enumerate(folders[:-1]) if folder in ("site-packages", "dist-packages")]
    return folders[roots[-1] + 1].removesuffix(".libs") if roots else None


def is_inside(path: str | None, folder: str | None) -> bool:
    return bool(path and folder and path.startswith((f"{folder}/", f"{folder}\\")))


def _parts(path: str) -> list[str]:
    return re.split(r"[/\\]", path)

"""Tell from its words whether code would get past the best-effort guard. Runs in the kernel."""

from __future__ import annotations

from collections.abc import Set

_OS_CALLS = "system popen startfile posix_spawn spawnl spawnlp spawnv spawnvp execl execlp execv execve execvp"
_SHELL_MAGICS = "system getoutput sx sc bash sh script cmd python python3 perl ruby pip conda uv rm rmdir mv cp"
# Each entry is a library, and the words that must come with it. With none, the library is enough.
_STARTS_PROGRAMS = {
    **dict.fromkeys(("subprocess", "multiprocessing", "ProcessPoolExecutor", "pexpect", "plumbum", "pty"), ""),
    **dict.fromkeys(("os", "posix", "nt"), _OS_CALLS),
    "asyncio": "create_subprocess_exec create_subprocess_shell",
    "get_ipython": _SHELL_MAGICS,
    "joblib": "Parallel",
}
_OPENS_A_DATABASE = {
    **dict.fromkeys(("sqlite3", "_sqlite3", "apsw", "aiosqlite", "sqlalchemy", "peewee", "duckdb", "_duckdb"), ""),
    **dict.fromkeys(("shelve", "dbm", "lmdb", "plyvel", "diskcache", "h5py", "tables", "netCDF4"), ""),
    **dict.fromkeys(("to_sql", "to_hdf", "HDFStore", "write_database"), ""),
    "get_ipython": "sql",
}


def visible_risk(words: Set[str]) -> str | None:
    """What the code does, as a phrase. `words` are the names in it and in the notebook's functions that it uses."""
    for risk, libraries in (("starts other programs", _STARTS_PROGRAMS), ("opens a database", _OPENS_A_DATABASE)):
        for library in words & libraries.keys():
            if not libraries[library] or not words.isdisjoint(libraries[library].split()):
                return risk
    return None

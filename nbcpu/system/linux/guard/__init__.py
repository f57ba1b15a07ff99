"""Linux's write guard, built on seccomp's user notification. Runs in the supervisor of trials.

A filter suspends each call that could change a file (`seccomp.py`). A thread of the supervisor finds the file that the
call means (`caller.py`), asks whether the guarded processes created it (`ownership.py`), and answers (`rules.py`).
It prevents accidents. It is no sandbox: a process that rewrites a path while its call is suspended can get past it.
"""

"""Run a cell, a function or a command again under other settings. Runs in the kernel, unless a module says otherwise.

`inputs/` copies what the code reads, `trials/` runs it in guarded processes, and `search/` chooses what to try.
"""

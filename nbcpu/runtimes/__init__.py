"""Find, describe and set thread pools. Runs in any process.

`known/` has one file for each runtime, written to the contract in `runtime.py`. `registry.py` finds those files,
and the other modules get all that they know of a runtime from there.
"""

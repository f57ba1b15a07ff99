"""Pure functions from a profile to its findings. Runs in any process, and never reads the live machine.

`rules/` has one file for each finding, written to the contract in `rule.py`. `resolve.py` finds and runs them.
"""

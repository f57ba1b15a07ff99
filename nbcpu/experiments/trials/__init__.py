"""Run trials. The modules of this folder run in the kernel.

The kernel starts a supervisor (`supervisor/`), which starts a trial server for each environment that is needed. A
server imports the libraries once, and each trial is a fork of it (`child/`). All talk in the types of `messages.py`.
"""

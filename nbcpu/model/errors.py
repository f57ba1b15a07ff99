"""Errors whose message is meant for the user, and needs no traceback. Runs in any process."""


class NbcpuError(Exception):
    """nbcpu could not do what was asked; the message names the cause."""


class BadValueError(NbcpuError, ValueError):
    """A flag or an argument has a value that cannot be used."""

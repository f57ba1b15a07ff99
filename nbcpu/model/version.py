"""The version, for the build and for any process."""

__version__ = "0.1.0"

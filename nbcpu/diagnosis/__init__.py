"""Pure functions from a profile to its findings."""

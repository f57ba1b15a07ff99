"""Fold events into a Profile. Nothing here reads the machine or a clock. Runs in any process."""

"""Joins recording, diagnosis, experiments and views. Only what `nbcpu` itself exports is public."""

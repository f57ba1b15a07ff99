"""Turns records into text, HTML, pictures and traces. Start at layout.py. Runs in any process."""

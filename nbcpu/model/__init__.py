"""The records that all other parts exchange, and the file format. Runs in any process."""

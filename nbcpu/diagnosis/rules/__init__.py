"""One file for each finding, each with a `RULE`. Runs in any process."""

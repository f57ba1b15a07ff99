"""Start, talk to and clean up after the processes in which trials run."""

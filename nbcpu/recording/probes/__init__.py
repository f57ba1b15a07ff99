"""One file for each source of measurements; `workload.py` turns them into events. Runs in the sampler."""

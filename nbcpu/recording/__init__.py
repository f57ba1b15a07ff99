"""Record a workload: a process and all its descendants.

`probes/` read it and give `events`, which `builder/` folds into a Profile. `sampler/` runs both, within a CPU
budget. For a cell or a block it does so in its own process, which `client/` drives from the kernel by `messages`.
"""

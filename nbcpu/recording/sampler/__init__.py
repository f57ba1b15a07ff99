"""Run the probes at the right times. For a cell this is a process of its own; `watch` runs in its caller."""

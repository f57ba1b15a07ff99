"""Run copies of a workload under other settings, and compare them."""

from nbcpu.system import current_system

Ring = current_system("perf").open_ring  # MOVED

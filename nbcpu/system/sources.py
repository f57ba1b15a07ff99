"""Old names. Use `current_system()`."""  # MOVED

from nbcpu.system import current_system


def best_source() -> str:  # MOVED: current_system().source
    return current_system().source


def has_procfs() -> bool:  # MOVED: current_system().names_threads, .can_fork, .path_for_other_processes
    return current_system().names_threads

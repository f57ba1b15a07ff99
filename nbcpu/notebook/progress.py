from typing import Any

from nbcpu.views.words import progress_label


def progress_line(progress: Any) -> str:  # MOVED to views.words.progress_label
    return progress_label(progress.message, progress.left_s)

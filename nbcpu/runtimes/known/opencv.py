"""OpenCV's pool. Runs in any process."""

from __future__ import annotations

from nbcpu.runtimes.runtime import Imported


class OpenCv(Imported):
    library, module_name, resize_code = "opencv", "cv2", "cv2.setNumThreads({})"
    files = works_in = r"cv2|libopencv\w*"
    size_variables, counts_quota = ("OPENCV_FOR_THREADS_NUM",), True

    def size(self) -> int | None:
        return int(self.module.getNumThreads())

    def resize(self, threads: int) -> None:
        self.module.setNumThreads(threads)

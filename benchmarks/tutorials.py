"""Runs notebooks or scripts under %cpuwatch, and prints every line that it says, for a reader to judge.

    python benchmarks/tutorials.py [--limit SECONDS] [--keep FOLDER] FILE...

Each file gets a new kernel in its own folder, and a script is one cell. A cell is interrupted at the limit.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import nbformat

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.kernel import Kernel


def cells_of(file: Path) -> list[str]:
    if file.suffix != ".ipynb":
        return [file.read_text()]
    return [cell.source for cell in nbformat.read(file, 4).cells if cell.cell_type == "code" and cell.source.strip()]


def run_file(file: Path, limit_s: float, keep: Path | None) -> None:
    cells, failed, said = cells_of(file), 0, []
    with Kernel(cwd=file.parent) as kernel:
        kernel.run("import sys; del sys.argv[1:]\n%cpuwatch on -o watched_")
        for number, cell in enumerate(cells, 1):
            run = kernel.start(cell)
            try:
                kernel.until(lambda run=run: run.idle, limit_s)
            except TimeoutError:
                kernel.interrupt()
                kernel.until(lambda run=run: run.idle, 10)
            failed += any(error["ename"] != "KeyboardInterrupt" for error in run.of("error"))
            lines = [line for line in run.stderr.splitlines() if line.startswith("nbcpu:")]
            said += [f"    cell {number}: {line}" for line in lines]
        kernel.run("%cpuwatch off")
        judged = kernel.value("len(watched_)")
        if keep:
            name = str(keep.resolve() / file.stem)
            kernel.run(f"for each in watched_: each.save({name!r} + '-' + each.title[4:-1] + '.nbcpu')")
    print(f"{file.name}: {len(cells)} cells, {failed} failed, {judged} judged, {len(said)} lines", *said, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE")
    parser.add_argument("--limit", type=float, default=4.0, metavar="SECONDS")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="save the profiles there")
    arguments = parser.parse_args()
    for file in arguments.files:
        run_file(file, arguments.limit, arguments.keep)
        sys.stdout.flush()


if __name__ == "__main__":
    main()

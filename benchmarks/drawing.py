"""How long profiles of each size take to draw, and what they weigh, as a Markdown table.

python benchmarks/drawing.py
"""

from __future__ import annotations

import dataclasses
import functools
import json
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright
from scale import built_run

from nbcpu.model.file import pack
from nbcpu.model.profile import Profile, Summary
from nbcpu.views.html import page as page_of
from nbcpu.views.html import static_bundle
from tests import built
from tests.views.stacks import cluster, with_random_stacks


def median_s(action: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def packed_size(record: Profile) -> int:
    """Of a file for each host."""
    return sum(len(pack(host)) for host in record.parts or (record,))


def anew(view: Callable[[Profile], object], record: Profile) -> None:
    """On a copy, so that nothing is remembered from the last time."""
    view(dataclasses.replace(record))


def open_page(browser: Browser, path: Path) -> None:
    page = browser.new_page()
    page.goto(path.as_uri())
    for frame in page.frames[1:]:
        frame.wait_for_selector("body[data-drawn]", state="attached")
    page.close()


def main() -> None:
    large = built.profile(128, 512, 2048, processes=32, others=0.8)
    host = built.profile(64, 64, 2048, processes=64, others=0.3)
    profiles = {
        "an empty cell": Profile(Summary(0.001, 0.0), built.machine()),
        "2 cores, 2 threads, 200 bins": built.profile(bins=200),
        "128 cores, 51 threads, 2048 bins": built.profile(128, 51, 2048, others=0.8),
        "128 cores, 512 threads, 205 bins": built.profile(128, 512, 205, processes=32, others=0.8),
        "128 cores, 512 threads, 2048 bins": large,
        "the same, every value random": built.with_noise(large),
        "an hour on 128 cores": built_run(128, 3600)[0],
        "64 workers, 20,000 stacks in 300,000 rows": with_random_stacks(host, 20_000, 300_000),
        "64 hosts of 64 cores, 2048 bins and 10,000 rows each, all random": cluster(
            with_random_stacks(host, 5000, 10_000), 64, noisy=True
        ),
    }
    print("| profile | text and picture | page | in Chromium | in a notebook | page size | .nbcpu size |")
    print("|---|---:|---:|---:|---:|---:|---:|")
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as folder:
        browser, path = playwright.chromium.launch(executable_path=shutil.which("chromium")), Path(folder, "p.html")
        for name, record in profiles.items():
            sizes = [len(json.dumps(static_bundle(record))), path.write_bytes(page_of(record).encode())]
            actions = [functools.partial(anew, view, record) for view in (static_bundle, page_of)]
            times = map(median_s, [*actions, functools.partial(open_page, browser, path)])
            cells = [f"{each:.3f} s" for each in times] + [
                f"{size / 1000:,.0f} KB" for size in [*sizes, packed_size(record)]
            ]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

"""Interactive plots: an iframe in which the scripts in web/ build a Bokeh document. Runs in any process.

The bokeh package is never imported, because it imports NumPy: only its bundle of BokehJS is read.
"""

from __future__ import annotations

import base64
import dataclasses
import functools
import gzip
import html
import importlib.util
import json
import zlib
from pathlib import Path
from typing import Any

from nbcpu.model.profile import Profile
from nbcpu.model.tuning import Tuning
from nbcpu.views import png
from nbcpu.views.bands import Band, line_sources
from nbcpu.views.charts import charts_of
from nbcpu.views.markup import asset, escape, picture
from nbcpu.views.scene import COLOURS, GAMMA, Scene, scenes_of
from nbcpu.views.words import clean

_MOST_COLUMNS = 2048
_MOST_PAYLOAD_BYTES = 1_200_000  # with BokehJS and the picture, a page stays under 2 MB
_MOST_MARKS = 2000  # that tooltips can name
_CHARACTERS = [ord("(") + min(percent, 100) // 2 for percent in range(256)]  # in steps of 2%

Payload = dict[str, Any]


def library_html() -> str:
    """BokehJS and our script, hidden, for the frames of a page to share."""
    name, packed = _library()
    return f'<div hidden data-nbcpu-library="{name}" data-packed="{packed}"></div>'


def profile_frame(record: Profile, inline: bool = False) -> str:
    """Empty where there is nothing to draw. Unless `inline`, the page must hold `library_html()`."""
    scenes = scenes_of(record)
    if not scenes:
        return ""
    columns = _MOST_COLUMNS
    while True:
        packed = _packed_payload({"scenes": [_scene(scene, columns) for scene in scenes]})
        if len(packed) <= _MOST_PAYLOAD_BYTES or columns <= 128:
            break
        columns //= 2
    height = sum(map(png.scene_height, scenes))
    return _frame("CPU use over time", packed, png.scenes_png(scenes), height, inline)


def tuning_frame(record: Tuning, inline: bool = False) -> str:
    charts = charts_of(record)
    if not charts:
        return ""
    packed = _packed_payload({"charts": [dataclasses.asdict(chart) for chart in charts]})
    height = max(map(png.chart_height, charts))
    return _frame("Wall time and CPU time of each trial", packed, png.png_of(record), height, inline)


@functools.cache
def _library() -> tuple[str, str]:
    """A name for this version, and the packed scripts. Without BokehJS a frame keeps its picture."""
    spec = importlib.util.find_spec("bokeh")
    bundle = Path(spec.origin).parent / "server/static/js/bokeh.min.js" if spec and spec.origin else None
    if bundle is None or not bundle.is_file():
        return "missing", ""
    ours = "".join(map(asset, ("plots.js", "profile.js", "search.js")))
    scripts = bundle.read_bytes() + f"\n;window.nbcpu = (() => {{\n{ours}\nreturn {{show}}}})()".encode()
    return f"{zlib.crc32(scripts):08x}", _pack(scripts)


def _pack(data: bytes) -> str:
    return base64.b64encode(gzip.compress(data, compresslevel=4, mtime=0)).decode()


def _packed_payload(payload: Payload) -> str:
    """In base64, no text of the user's can end a tag or a string."""
    sizes = {"heading": png.HEADING_PX, "total": png.TOTAL_PX, "axis": png.AXIS_PX, "gamma": GAMMA}
    return _pack(json.dumps({**payload, "colours": COLOURS, "sizes": sizes}, separators=(",", ":")).encode())


def _frame(title: str, packed: str, still: bytes, height: int, inline: bool) -> str:
    document = (
        f'<!doctype html><meta charset="utf-8"><title>{escape(title)}</title><style>{asset("frame.css")}</style>'
        f'<body data-library="{_library()[0]}" data-payload="{packed}">{picture(still, title)}'
        f"{library_html() if inline else ''}<script>{asset('frame.js')}</script>"
    )
    source = html.escape(document, quote=False).replace('"', "&quot;")
    style = f"display:block;width:100%;max-width:1100px;height:{height}px;border:0"
    return f'<iframe title="{escape(title)}" style="{style}" srcdoc="{source}"></iframe>'


def _scene(scene: Scene, columns: int) -> Payload:
    profile, timeline, stack = scene.profile, scene.timeline, scene.stack()
    ceiling, merged = scene.ceiling(stack), timeline.step_s > 1.5 * profile.interval_s
    return {
        "host": scene.host,
        "offset": scene.offset_s,
        "end": scene.end_s,
        "step": timeline.step_s,
        "tail": scene.tail_start_s,
        "capacity": profile.machine.capacity,
        "ceiling": ceiling,
        "levels": scene.levels(ceiling),
        "heading": scene.heading("total"),
        "stack": [[round(cores, 2) for cores in values] for values in stack],
        "peak": [round(cores, 2) for cores in timeline.peak.dense(timeline.length)] if merged else None,
        "running": [int(line) for line in timeline.line.dense(timeline.length)],
        "sources": line_sources(profile),
        "marks": [(clean(mark.label, 60), mark.start_s, mark.end_s) for mark in profile.marks[:_MOST_MARKS]],
        "above": [_band(scene, band, columns) for band in scene.above],
        "below": [_band(scene, band, columns) for band in scene.below],
    }


def _band(scene: Scene, band: Band, columns: int) -> Payload:
    layers = scene.layers(band, columns)
    return {
        "kind": band.kind,
        "heading": scene.heading(band.kind),
        "rows": [(row.height, row.detail, bool(row.second)) for row in band.rows],
        "labels": band.labels,
        "rules": band.rules,
        "columns": layers[0].width,
        # A character a cell, from "(" on: gzip packs that far better than it does base64.
        "layers": [layer.point(_CHARACTERS).tobytes().decode("ascii") for layer in layers],
    }

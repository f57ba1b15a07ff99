"""Report on a saved profile, or convert it.

Several files, one from each node of a job, are merged into one view by host.
"""

from __future__ import annotations

import argparse
import sys

from nbcpu.api.files import load_profile
from nbcpu.api.profiling import Profile
from nbcpu.cli import console, flags, recording
from nbcpu.model.merge import merge
from nbcpu.views.text import profile_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "examples:\n  nbcpu show train.nbcpu\n  nbcpu show node0.nbcpu node1.nbcpu -o job.html"
    parser.add_argument("files", nargs="+", metavar="FILE", help="a .nbcpu file")
    parser.add_argument("--json", action="store_true", help="print the profile's tables as JSON, not the report")
    flags.add_output(parser)


def run(args: argparse.Namespace) -> int:
    output, profiles = flags.output_of(args), []
    try:
        for name in args.files:
            console.progress(f"reading {name}")
            profiles.append(load_profile(name))
    finally:
        console.progress()
    record = merge(profiles)
    if output is not None:
        console.say(recording.save(record, output))
    if args.json:
        console.print_json(Profile(record).to_dict())
    else:
        console.report(profile_text, record, sys.stdout)
    return 0

"""Keep a harmless note from repeating under every cell. Runs in the kernel."""

from __future__ import annotations

import dataclasses

from nbcpu.api.profiling import Profile
from nbcpu.model.findings import Finding

_shown: set[str] = set()


def without_repeats(profile: Profile, shown: bool) -> Profile:
    """The profile without the harmless notes that this kernel has shown before. `shown` says whether this one is."""
    record = profile._record
    kept = tuple(finding for finding in record.findings if not _is_repeat(finding))
    if shown:
        _shown.update(finding.message for finding in kept if finding.is_harmless)
    return Profile(dataclasses.replace(record, findings=kept))


def _is_repeat(finding: Finding) -> bool:
    return finding.is_harmless and finding.message in _shown

"""Where a panel's still copy goes."""

import sys
from unittest import mock

import pytest

from nbcpu.notebook import showing


@pytest.mark.parametrize("in_colab", [False, True])
def test_a_still_copy_is_not_shown_beside_its_panel(in_colab, monkeypatch):
    published, panel = [], mock.Mock()
    monkeypatch.setattr(showing, "publish_display_data", published.append)
    if in_colab:
        monkeypatch.setitem(sys.modules, "google.colab", mock.Mock())
    showing.publish_still({"text/html": "<p>copy</p>"}, panel)
    folded = [
        bundle["text/html"].startswith("<details>") and "<p>copy</p>" in bundle["text/html"] for bundle in published
    ]
    assert (folded, panel.still.publish.called) == ([True] * in_colab, not in_colab)

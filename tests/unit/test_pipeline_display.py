"""What the summary says of the options that `--pipeline` chose."""

import pytest

from specmgr.cli.summary import option_lines
from specmgr.results import PipelineResult, VariantResult


@pytest.mark.parametrize(
    ("status", "words"),
    [
        ("not_faster", "none was found that makes"),
        ("not_reached", "timing 1 variant needs a larger --budget"),
    ],
)
def test_no_option_is_called_useless_unless_it_was_tried(status, words):
    tried = (VariantResult((), "chosen"), VariantResult(("--some-flag",), status))
    [line] = option_lines(PipelineResult("model.spec.flags", (), tried))
    assert words in line

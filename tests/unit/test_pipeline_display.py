"""What the summary says of the options that `--pipeline` chose."""

import pytest

from specmgr.cli.summary import option_lines, variant_lines
from specmgr.results import PipelineResult, VariantResult


@pytest.mark.parametrize(
    ("status", "words"),
    [
        ("not_faster", "none that was tried makes"),
        ("not_reached", "1 variant went untimed for lack of --budget"),
    ],
)
def test_no_option_is_called_useless_unless_it_was_tried(status, words):
    tried = (VariantResult((), "chosen"), VariantResult(("--some-flag",), status))
    [line] = option_lines(PipelineResult("model.spec.flags", (), tried))
    assert words in line


def lines(*tried):
    variants = (
        VariantResult((), status, options=options, reason=reason) for options, status, reason in tried
    )
    return list(variant_lines(PipelineResult(None, (), tuple(variants))))


def test_failed_variants_are_said_to_be_harmless_and_share_their_reason():
    heading, *rest = lines(
        ((), "chosen", None),
        (("a",), "failed", "out of stack"),
        (("a", "b"), "failed", "out of stack"),
        (("c",), "not_reached", "no time"),
    )
    assert "does not affect your build" in heading
    assert rest == [
        "  a",
        "  a + b",
        "    out of stack",
        "Variants: the one with no added options was kept; 2 failed, 1 not reached in time",
    ]


def test_a_failure_under_the_user_s_own_flags_is_not_said_to_be_harmless():
    assert lines(((), "failed", "out of stack"), (("a",), "chosen", None)) == [
        "With no added options, the model failed: out of stack",
        "Variants: 1 chosen; 1 failed",
    ]

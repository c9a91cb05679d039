"""Every error that the command line prints starts with `error:`, or with its place and then that."""

import pytest

from specmgr.cli.printing import with_error_prefix


@pytest.mark.parametrize(
    "message", ["error: no", "a.mlir: error: no", "<stdin>:3:1: error: no", "my model.mlir:3:1: error: no"]
)
def test_a_diagnostic_stays_as_it_is(message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my model.mlir").touch()
    assert with_error_prefix(message) == message


@pytest.mark.parametrize(
    "message",
    [
        "no",
        "the model does not compile: error: no",
        "the model does not compile: a.mlir:3:1: error: no",
        f"{'a long cause, ' * 400}: error: no",
    ],
    ids=["plain", "quotes", "quotes with a place", "long"],
)
def test_any_other_error_gets_a_prefix_even_if_it_quotes_a_diagnostic(message):
    assert with_error_prefix(message) == f"error: {message}"

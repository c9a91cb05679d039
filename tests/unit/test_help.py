import re

import pytest
from typer.testing import CliRunner

from specmgr.cli import app

from support.interface import all_commands


def listed_options(command):
    """Return the long options under each heading of a command's help."""
    text = CliRunner().invoke(app, [command, "--help"]).stdout
    sections = re.findall(r"(?m)^(\w.*):\n((?:  .*\n)+)", text)
    return {heading: re.findall(r"(?m)^  (?:-\w, )?(--[\w-]+)", lines) for heading, lines in sections}


@pytest.mark.parametrize("command", ["tune", "bench"])
def test_each_option_is_listed_once_with_the_usual_ones_first_and_the_rare_ones_last(command):
    groups = listed_options(command)
    declared = [word for one in all_commands()[command].params for word in one.opts if word.startswith("--")]
    assert sorted(option for own in groups.values() for option in own) == sorted([*declared, "--help"])
    assert list(groups)[:2] == ["Arguments", "Options"] and list(groups)[-1] == "Advanced"
    assert "--target" in groups["Options"] and len(groups["Options"]) <= 10
    assert {"--timer", "--sleep-us", "--run-timeout"} <= set(groups["Advanced"])

import re

import pytest

from specmgr.iree.pipeline_options import OPTIONS

from support.interface import all_commands
from support.paths import PAGES, ROOT


def test_every_option_is_in_the_docs():
    words = set(re.findall(r"(?<![\w-])--[\w-]+", "".join(page.read_text() for page in PAGES)))
    commands = [command for name, command in all_commands().items() if name]
    options = {name for command in commands for parameter in command.params for name in parameter.opts}
    assert {name for name in options if name.startswith("--")} - words == set()


def test_every_option_of_the_pipeline_is_in_the_docs_and_in_bold_if_the_search_starts_with_it():
    page = (ROOT / "docs/pipeline.md").read_text()
    assert [option.name for option in OPTIONS if f"`{option.name}`" not in page] == []
    assert set(re.findall(r"\*\*`(.*?)`", page)) == {
        one.name for one in OPTIONS if one.major and not one.risk
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.is_file()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]

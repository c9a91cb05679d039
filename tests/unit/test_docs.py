import re

import pytest

from specmgr.iree.pipeline_options import OPTIONS

from support.interface import all_commands
from support.paths import PAGES, ROOT


def manual_of(command):
    """Return commands.md, less the section on `tune` for any other command, and the pages in the command's row."""
    page = (ROOT / "docs/commands.md").read_text()
    [row] = [line for line in page.splitlines()[:20] if re.search(rf"`(db )?{command.split()[-1]}[ `]", line)]
    linked = [(ROOT / "docs" / name).read_text() for name in re.findall(r"\((\S+\.md)", row)]
    return "".join([page if command == "tune" else re.sub(r"(?s)## tune.*?\n## ", "", page), *linked])


@pytest.mark.parametrize(("name", "command"), [pair for pair in all_commands().items() if pair[0]])
def test_every_option_is_in_the_docs_of_its_command(name, command):
    prose = re.sub(r"(?s)```.*?```", "", manual_of(name))
    quoted = " ".join(span for span in re.findall(r"`(.*?)`", prose) if not span.startswith("iree-"))
    words = set(re.findall(r"(?<![\w-])--?[\w-]+", quoted))
    options = {word for parameter in command.params for word in parameter.opts if word.startswith("-")}
    assert options - words == set()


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

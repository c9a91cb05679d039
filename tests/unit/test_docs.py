import re

import pytest

from specmgr.iree.pipeline_options import OPTIONS

from support.interface import all_commands
from support.paths import PAGES, ROOT

GUIDES = [ROOT / "CONTRIBUTING.md", ROOT / "benchmarks/README.md"]


def sections(page):
    """Map each anchor of a page to the text under its heading, with its subsections. "" is the whole page."""
    text = re.sub(r"(?s)```.*?```", "", page.read_text())
    found = {"": text}
    for heading in re.finditer(r"^(#+) (.*)", text, re.MULTILINE):
        anchor = re.sub(r"[^\w -]", "", heading[2].lower()).replace(" ", "-")
        found[anchor] = re.split(rf"\n#{{1,{len(heading[1])}}} ", text[heading.end() :])[0]
    return found


def links(page, text):
    """List the file and the anchor of each link in some of a page's text."""
    found = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text)
    return [(page.parent / path if path else page, anchor) for path, anchor in found]


def manual_of(command):
    """Return what the reference says of all commands, this command's row, and the sections that the row links to."""
    page = ROOT / "docs/reference.md"
    lines = sections(page)["commands"].splitlines()
    [row] = [line for line in lines if re.match(rf"\| \[[^]]*`{command}[ `]", line)]
    linked = [sections(target)[anchor] for target, anchor in links(page, row)]
    return "\n".join([*(line for line in lines if not line.startswith("|")), row, *linked])


@pytest.mark.parametrize(("name", "command"), [pair for pair in all_commands().items() if pair[0]])
def test_every_option_is_in_the_docs_of_its_command(name, command):
    spans = re.findall(r"`(.*?)`", manual_of(name))
    quoted = " ".join(span for span in spans if not span.startswith("iree-"))
    words = set(re.findall(r"(?<![\w-])--?[\w-]+", quoted))
    options = {word for parameter in command.params for word in parameter.opts if word.startswith("-")}
    assert options - words == set()


def test_every_option_of_the_pipeline_is_in_the_docs_and_in_bold_if_the_search_starts_with_it():
    page = sections(ROOT / "docs/reference.md")["pipeline-options"]
    assert [option.name for option in OPTIONS if f"`{option.name}`" not in page] == []
    assert set(re.findall(r"\*\*`(.*?)`", page)) == {
        one.name for one in OPTIONS if one.major and not one.risk
    }


@pytest.mark.parametrize("page", [*PAGES, *GUIDES], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in links(page, page.read_text()):
        assert target.is_file()
        assert not anchor or anchor in sections(target)


def test_the_readme_lists_every_page_of_the_manual():
    listed = {target for target, _ in links(PAGES[0], sections(PAGES[0])["documentation"])}
    assert listed == {*PAGES[1:], *GUIDES}

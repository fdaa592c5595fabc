"""The manual's links resolve, and it documents every command."""

import re

import pytest
import typer.main

from moonshine_export.cli.main import app
from support.programs import PROJECT

PAGES = sorted([*PROJECT.glob("*.md"), *PROJECT.glob("docs/*.md")])


def read_prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_inside_the_project_resolves(page):
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", read_prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in list_anchors(target)), link


def test_the_readme_lists_every_page_and_the_reference_every_command():
    readme, reference = ((PROJECT / name).read_text() for name in ("README.md", "docs/commands.md"))
    assert [page for page in PROJECT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []
    commands = typer.main.get_command(app).commands
    assert [name for name in commands if f"| `{name}" not in reference] == []

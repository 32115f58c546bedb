"""What the pages point to exists."""

import re

import click
import pytest

from durafold_projections.cli.main import durafold
from tests.docs.pages import PAGES, anchors, links, spans
from tests.support.programs import REPOSITORY


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = (PAGES[page].parent / path).resolve() if path else PAGES[page]
    return "://" in link or (target.exists() and (not anchor or anchor in anchors(target)))


def is_in_the_repository(page, span):
    if module := re.match(r"python -m (tests[\w.]+)", span):
        path = REPOSITORY / module[1].replace(".", "/")
        return path.with_suffix(".py").exists() or (path / "__main__.py").exists()
    paths = re.findall(r"(?<!\S)(?:engine|projections|tests|fixtures|\.ci)/[\w./-]*", span)
    return all((REPOSITORY / it).exists() for it in paths)


def is_understood_by_the_command(page, span):
    command, context = durafold, click.Context(durafold)
    if not (said := re.match(r"durafold ([a-z].*)", span)):
        return True
    words = said[1].split()
    while isinstance(command, click.Group) and words and words[0][0].islower():
        if not (command := command.get_command(context, words.pop(0))):
            return False
    known = {name for it in command.get_params(context) for name in it.opts + it.secondary_opts}
    return set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", " ".join(words))) <= known


@pytest.mark.parametrize(
    ("check", "items"),
    [(resolves, links), (is_in_the_repository, spans), (is_understood_by_the_command, spans)],
    ids=["links and anchors", "paths", "verbs and options"],
)
def test_what_the_pages_name_exists(check, items):
    assert [f"{page}: {it}" for page in PAGES for it in items(page) if not check(page, it)] == []


def test_a_wrong_anchor_path_verb_or_option_is_caught():
    assert not resolves("engine.md", "machines.md#no-such-heading")
    assert not is_in_the_repository("engine.md", "pytest tests/no_such.py")
    assert not is_understood_by_the_command("engine.md", "durafold box no-such-verb")
    assert not is_understood_by_the_command("engine.md", "durafold tail --no-such-option")


def test_every_page_is_in_the_readmes_table():
    rows = "".join(re.findall(r"^\|.*", PAGES["README.md"].read_text(), re.MULTILINE))
    assert [it for it in PAGES if f"](docs/{it})" not in rows] == ["README.md"]

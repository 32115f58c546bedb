"""The map in architecture.md matches the source."""

import re

from tests.support.programs import REPOSITORY

PACKAGES = (REPOSITORY / "engine/durafold", REPOSITORY / "projections/durafold_projections")
NAMED = set(re.findall(r"`([\w/]+(?:/|\.py))`", (REPOSITORY / "docs/architecture.md").read_text()))


def test_every_source_folder_is_on_the_map():
    folders = {
        f"{it.parent.relative_to(package)}/"
        for package in PACKAGES
        for it in package.glob("*/**/__init__.py")
    }
    assert "supervisor/process/" in folders
    assert folders - NAMED == set()


def test_every_folder_and_module_on_the_map_exists():
    roots = (REPOSITORY, *PACKAGES, PACKAGES[0] / "runtime")
    assert [it for it in NAMED if not any((root / it).exists() for root in roots)] == []


def test_every_module_opens_with_its_job():
    modules = [it for package in PACKAGES for it in package.rglob("*.py")]
    assert [it for it in modules if not it.read_text().startswith(('"""', 'r"""'))] == []

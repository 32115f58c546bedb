"""Finds the data folder of a config that is reached through a link, such as `current`.

The data folder is a supervisor's identity. Inside the folder that the link leads to, it would be
lost from sight when the link moves, and deleted with that release. So it is kept beside the link.
Where one is inside a release all the same, it is not passed over in silence.
"""

import contextlib
import glob
import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from durafold.supervisor import presence

DEFAULT_DATA_DIR = ".durafold"
_USUAL_LINK = "current"
_LEVELS = 4
"""How far above a config a link to its folder is looked for."""


class Link(NamedTuple):
    path: Path
    target: Path

    def home(self, data_dir: Path) -> Path:
        """The place beside the link for a data folder that would be inside its target."""
        inside = str(data_dir.relative_to(self.target))
        suffix = "" if inside == DEFAULT_DATA_DIR else "+" + quote(inside, safe="")
        return self.path.with_name(f"{DEFAULT_DATA_DIR}-{self.path.name}{suffix}")

    def picks_a_release(self) -> bool:
        """As `current -> releases/7` does, and a link to a folder that was moved does not."""
        above = self.path.parent
        is_below = above != above.parent and above in self.target.parents
        return is_below and self.path.name != self.target.name


class Rival(NamedTuple):
    """A running supervisor that may be the config's, from another place of the link."""

    link: Link
    folder: Path
    """Where its config would be."""
    data_dir: Path


class Place:
    def __init__(self, folder: str, data_dir: str) -> None:
        """`folder` is the config's, as it was given. `data_dir` is where that really leads."""
        self._folder, self._data_dir = Path(os.path.realpath(folder)), Path(data_dir)
        self._spelled = self._holding(_links_in(folder))

    @cached_property
    def _nearby(self) -> list[Link]:
        return list(_links_above(self._folder))

    @cached_property
    def _given(self) -> list[Link]:
        """A unit's WorkingDirectory leaves no trace of its link, so the usual one is assumed."""
        usual = (it for it in self._nearby if it.path.name == _USUAL_LINK)
        is_chosen = any(it.picks_a_release() for it in self._spelled)
        return self._spelled + ([] if is_chosen else self._holding(usual))

    def _holding(self, links: Iterable[Link]) -> list[Link]:
        return [
            it
            for it in links
            if it.target in self._data_dir.parents and self._folder.is_relative_to(it.target)
        ]

    def _homes(self, links: list[Link]) -> list[Path]:
        return [home for it in links if os.path.isdir(home := it.home(self._data_dir))]

    def settled(self) -> str | None:
        """The data folder, if there is no doubt about it."""
        if running := next(filter(_is_up, [*self._homes(self._spelled), self._data_dir]), None):
            return str(running)
        homes = self._homes(self._given)
        # Another link's supervisor is not that of a link which picks its own release.
        if not any(it.picks_a_release() for it in self._spelled):
            homes += self._homes(self._holding(self._nearby))
        return str(max(homes, key=_is_up)) if homes else None

    def rivals(self) -> Iterator[Rival]:
        for link in self._given:
            for target in _siblings(link):
                data_dir = target / self._data_dir.relative_to(link.target)
                if _is_up(data_dir) and not self._is_ours(data_dir):
                    yield Rival(link, target / self._folder.relative_to(link.target), data_dir)
        # The config is in a release that the link has left, or has yet to come to.
        holders = {
            it.parent: it for it in self._data_dir.parents if self._folder.is_relative_to(it)
        }
        for link in [] if self._is_chosen() else self._nearby:
            own = holders.get(link.target.parent)
            if own and _is_up(home := Link(link.path, own).home(self._data_dir)):
                yield Rival(link, link.path / self._folder.relative_to(own), home)

    def _is_chosen(self) -> bool:
        """Whether it was meant to have a supervisor of its own, as `staging` beside `current`."""
        return any(it.picks_a_release() for it in self._given)

    def _is_ours(self, data_dir: Path) -> bool:
        return os.path.realpath(data_dir) == os.path.realpath(self._data_dir)

    def fresh(self) -> str:
        """The data folder, given that no other is the config's."""
        if not os.path.lexists(self._data_dir):
            for link in self._given:
                if link.picks_a_release() and os.access(link.path.parent, os.W_OK):
                    return str(link.home(self._data_dir))
        return str(self._data_dir)


def _is_up(data_dir: Path) -> bool:
    try:
        return any(presence.holder(str(data_dir), role) for role in ("owner", "guardian"))
    except (OSError, AttributeError):  # It is another user's, or this is not Linux.
        return False


def _links_in(folder: str) -> Iterator[Link]:
    """Outermost first. After `cd current`, only the shell remembers the link."""
    here = os.environ.get("PWD", "")
    with contextlib.suppress(OSError):
        if os.path.isabs(here) and os.path.samefile(here, "."):
            folder = os.path.join(here, folder)
    path = Path(folder).absolute()
    for step in reversed((path, *path.parents)):
        if os.path.islink(step):
            yield Link(Path(os.path.realpath(step.parent), step.name), Path(os.path.realpath(step)))


def _links_above(folder: Path) -> Iterator[Link]:
    for above in folder.parents[:_LEVELS]:
        with contextlib.suppress(OSError), os.scandir(above) as entries:
            for path in sorted(it.path for it in entries if it.is_symlink()):
                yield Link(Path(path), Path(os.path.realpath(path)))


def _siblings(link: Link) -> Iterator[Path]:
    """Where the link may have led before: the folders whose path differs in one name."""
    parts = [glob.escape(it) for it in link.target.parts]
    shared = len(Path(os.path.commonpath([link.path.parent, link.target])).parts)
    for place in range(shared, len(parts)):
        for found in sorted(glob.glob(os.path.join(*parts[:place], "*", *parts[place + 1 :]))):
            if os.path.realpath(found) == found != str(link.target):
                yield Path(found)

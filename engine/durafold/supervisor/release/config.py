"""`[releases]`, and what the config says of the processes that belong to a release."""

import os
from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct

from durafold.supervisor.config import file as config_file
from durafold.supervisor.config import values
from durafold.supervisor.config.values import Checker, Readers
from durafold.supervisor.release.vocabulary import Rules

MOST_KEPT = 1000


class ReleasePlan(Struct, frozen=True):
    folder: str = ""
    """The config's."""
    subfolders: dict[str, str] = {}
    """Each `cwd` that is relative, as it was written: a release's starts at that one's folder."""
    keep: Annotated[int, Meta(ge=1, le=MOST_KEPT)] = Rules().keep
    keep_for: Annotated[float, Meta(ge=0)] | None = Rules().keep_for
    rollback_within: Annotated[float, Meta(ge=0)] = Rules().rollback_within
    file: str | None = None
    """The config, which a deploy over the control socket reads again."""


def _keep(value: object) -> int:
    if type(value) is not int or not 1 <= value <= MOST_KEPT:
        raise values.Mistake(f"give a whole number from 1 to {MOST_KEPT}, without quotes")
    return value


_RELEASES: Readers = {"keep": _keep, "keep_for": values.bound, "rollback_within": values.duration}


def read(checker: Checker, top: Mapping[str, Any]) -> ReleasePlan:
    """`top` has the config's sound entries."""
    subfolders = {}
    for name, written in top.get("process", {}).items():
        cwd = written.get("cwd", ".") if isinstance(written, dict) else None
        if isinstance(cwd, str) and not cwd.startswith(("/", "~")):
            subfolders[name] = os.path.normpath(cwd)
    own = checker.read(("releases",), top.get("releases", {}), _RELEASES)
    return ReleasePlan(
        config_file.resolve_path(checker.file, "."),
        subfolders,
        file=config_file.lasting_path(checker.file),
        **own,
    )

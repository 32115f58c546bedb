"""Which folder a scope is, and so where a path in it leads."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from durafold import Refused
from durafold.os import workspace
from durafold.supervisor.job.job import Scope, inside


class Place(NamedTuple):
    root: str
    """The operator's folder. No symlink is followed below it."""
    scope: str
    """The scope's folder, from the root."""
    target: str
    """From the scope's folder."""
    key: str
    """Names the scope and the target, and nothing of the host."""

    @property
    def path(self) -> str:
        return os.path.join(self.scope, self.target).rstrip("/")


class Scopes(NamedTuple):
    root: str
    server_roots: Mapping[str, str]

    def place(self, scope: Scope, path: str, role: str = "target") -> Place:
        target = inside(path, role)
        if (name := scope.server_root) is None:
            folder = f"{scope.server}/{scope.workspace}"
            return Place(self.root, folder, target, f"{folder}:{target}")
        if name not in self.server_roots:
            allowed = ", ".join(sorted(self.server_roots)) or "none"
            raise Refused("scope_not_allowed", f"{name!r} is no server root. Allowed: {allowed}")
        return Place(self.server_roots[name], "", target, f"{name}:{target}")

    def offer(self, capabilities: tuple[str, ...]) -> dict[str, list[str]]:
        return {"capabilities": list(capabilities), "server_roots": sorted(self.server_roots)}

    def overlap(self) -> str | None:
        """A server root whose files another scope reaches too. They would have two versions."""
        others = [_prefix(self.root)]
        for name, path in self.server_roots.items():
            folder = _prefix(path)
            if any(folder.startswith(other) or other.startswith(folder) for other in others):
                return name
            others.append(folder)
        return None


def contains(outer: str, inner: str) -> bool:
    return _prefix(inner).startswith(_prefix(outer))


def _prefix(folder: str) -> str:
    """What the real path of everything in the folder starts with."""
    return os.path.join(os.path.realpath(folder), "")


@contextlib.contextmanager
def explaining(subject: str) -> Iterator[None]:
    """Turns what the file system says into a refusal."""
    try:
        yield
    except OSError as error:
        code, reason = workspace.meaning(error)
        raise Refused(code, f"{subject}: {reason}") from None

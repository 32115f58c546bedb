"""Which installed files make up the supervisor's runtime, and their digest.

Every `up` asks, so the metadata is read directly: importing `importlib.metadata` alone takes twice
as long as all of this.
"""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from typing import NamedTuple

from durafold.supervisor.owner.runtimes import copies

DISTRIBUTIONS = (
    "msgspec",
    "trio",
    "httpx",
    "cronsim",
    "httptools",
    "python_dotenv",
    "watchfiles",
    "webencodings",
    "obstore",
)
"""What owner and proxy import. Each is copied if it is installed, with all that it requires."""

_MODULES = {"python_dotenv": ["dotenv"], "attrs": ["attr", "attrs"]}
_PACKAGE = os.path.abspath(os.path.join(__file__, "../../../.."))
_NEVER_RUN = re.compile(
    r"(^|/)(__pycache__|_tests)/|^durafold/testing/(?!__init__|canonical)|\.(pyi|pyx|pxd|c|h|typed)$"
)
_COMMAND = "durafold_projections"
_FOR_WHY = ("__init__.py", "terminal.py", "words.py", "history", "logs", "rollout", "why")
"""The parts of the command's package that a program needs to explain an alert."""


class File(NamedTuple):
    name: str
    """Below the folder that is on `sys.path`."""
    source: str
    fingerprint: str
    content: bytes | None = None
    """Unless an installer vouches for the file, and so replaces it and never edits it."""
    modified_ns: int = 0


class Survey(NamedTuple):
    digest: str
    files: list[File]
    version: str | None = None


def version() -> str | None:
    """That of this installation of durafold, if an installer has recorded one."""
    info = _installed().get("durafold")
    found = re.search(r"(?m)^Version: *(\S+)", _text(f"{info}/METADATA")) if info else None
    return found[1] if found else None


def survey() -> Survey:
    found = (*_dependencies(), *_read(_PACKAGE, "durafold"), *_for_why())
    files = {file.name: file for file in found}
    ordered = [files[name] for name in sorted(files)]
    own = version()
    lines = [copies.interpreter(), sys.version, str(own)]
    lines += [f"{file.name} {file.fingerprint}" for file in ordered]
    return Survey(_sha256(os.fsencode("\n".join(lines)))[:24], ordered, own)


def _read(path: str, name: str) -> Iterator[File]:
    if os.path.isdir(path):
        for entry in os.listdir(path):
            if entry != "__pycache__" and not entry.startswith((".", "#")) and entry[-1] != "~":
                yield from _read(f"{path}/{entry}", f"{name}/{entry}")
    elif not _NEVER_RUN.search(name):
        with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
            modified, content = os.fstat(file.fileno()).st_mtime_ns, file.read()
            yield File(name, path, _sha256(content), content, modified)


def _for_why() -> Iterator[File]:
    if (spec := find_spec(_COMMAND)) and spec.origin:
        for part in _FOR_WHY:
            yield from _read(f"{os.path.dirname(spec.origin)}/{part}", f"{_COMMAND}/{part}")


def _dependencies() -> Iterator[File]:
    installed, wanted = _installed(), list(DISTRIBUTIONS)
    # Schedules need time zones. Some hosts have none, and some lack the older names.
    if not os.path.exists("/usr/share/zoneinfo/US/Eastern"):
        wanted.append("tzdata")
    for name in wanted:
        info = installed.get(name)
        yield from (info and _recorded(info)) or _found(name, info)
        for required in map(_normal, _requirements(info) if info else ()):
            if required in installed and required not in wanted:
                wanted.append(required)


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


def _installed() -> dict[str, str]:
    """The metadata folder of each distribution."""
    found: dict[str, str] = {}
    for place in sys.path:
        with contextlib.suppress(OSError):
            for entry in os.listdir(place):
                stem, suffix = os.path.splitext(entry)
                if suffix in (".dist-info", ".egg-info"):
                    found.setdefault(_normal(stem.partition("-")[0]), f"{place}/{entry}")
    return found


def _text(path: str) -> str:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _requirements(info: str) -> list[str]:
    """Other markers than `extra` are not evaluated: at worst one too many is copied."""
    if info.endswith(".egg-info"):
        plain = re.sub(r"(?ms)^\[[^:].*?(?=^\[|\Z)", "", _text(f"{info}/requires.txt"))
        return re.findall(r"(?m)^[\w.-]+", plain)
    return re.findall(r"(?m)^Requires-Dist: *([\w.-]+)(?!.*\bextra *==)", _text(f"{info}/METADATA"))


def _recorded(info: str) -> list[File]:
    """Empty if the installer kept no list, or if the installation is editable."""
    place, own = os.path.split(info)
    files = []
    for name, fingerprint in re.findall(r'(?m)^"?(.+?)"?,([^,]+),\d*$', _text(f"{info}/RECORD")):
        if name.endswith(".pth"):
            return []
        elsewhere = name.startswith(("..", "/", f"{own}/")) and name != f"{own}/METADATA"
        if not elsewhere and not _NEVER_RUN.search(name):
            files.append(File(name, f"{place}/{name}", fingerprint))
    return files


def _found(name: str, info: str | None) -> Iterator[File]:
    """The files that importing it would use."""
    listed = _text(f"{info}/top_level.txt").split() if info else []
    for module in listed or _MODULES.get(name, [name]):
        if module.isidentifier() and (spec := find_spec(module)) and spec.has_location:
            assert spec.origin is not None
            path = os.path.dirname(spec.origin) if spec.submodule_search_locations else spec.origin
            yield from _read(path, os.path.basename(path))


def _sha256(data: bytes) -> str:
    import hashlib  # It loads OpenSSL, and `status` asks only for the version.

    return hashlib.sha256(data).hexdigest()

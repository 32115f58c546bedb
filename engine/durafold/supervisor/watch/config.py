"""A process's `watch`."""

import os
from collections.abc import Iterable

from durafold.supervisor.config import file as config_file
from durafold.supervisor.config import values
from durafold.supervisor.config.values import Mistake

_MOST_PATTERNS = 100


def has_wildcard(text: str) -> bool:
    return "*" in text or "?" in text


def read(value: object) -> list[str]:
    patterns = [value] if isinstance(value, str) else value
    if not isinstance(patterns, list):
        raise Mistake('give a list of folders, files or patterns, such as ["src", "*.py"]')
    if len(patterns) > _MOST_PATTERNS:
        raise Mistake(f"keep to at most {_MOST_PATTERNS} entries")
    for pattern in patterns:
        if values.path(pattern) == "!":
            raise Mistake('put what is to be left out after the "!", such as "!dist"')
        if has_wildcard(pattern) and "{" in pattern and "," in pattern:
            raise Mistake('braces are not expanded: give each pattern, as in ["*.js", "*.ts"]')
    if patterns and all(pattern.startswith("!") for pattern in patterns):
        raise Mistake('this only leaves things out: add what to watch, such as "."')
    return patterns


def placed(file: str, cwd: str, patterns: Iterable[str]) -> tuple[str, ...]:
    """As seen from the process's folder, so that in a release they mean that release's files.

    Each starts with "./", "/" or, if it leaves something out, with "!" and one of those.
    """
    found = []
    for written in patterns:
        sign, pattern = ("!", written[1:]) if written.startswith("!") else ("", written)
        if "/" not in pattern.rstrip("/") and (sign or has_wildcard(pattern)):
            pattern = f"**/{pattern}"
        path = config_file.resolve_path(file, pattern)
        is_absolute = os.path.isabs(os.path.expanduser(pattern))
        found.append(sign + (path if is_absolute else f"./{os.path.relpath(path, cwd)}"))
    return tuple(found)


def missing(cwd: str, patterns: Iterable[str]) -> list[str]:
    """The paths that are to be watched and don't exist, which may be a slip of the pen."""
    plain = (it for it in patterns if not it.startswith("!") and not has_wildcard(it))
    paths = (os.path.normpath(os.path.join(cwd, it)) for it in plain)
    return [path for path in paths if not os.path.exists(path)]

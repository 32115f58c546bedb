"""What a store holds, in forms that can be compared and searched."""

import contextlib
from pathlib import Path

from durafold.log.reading import open_source


def whole_base(base):
    return base and (copy := base.copy())._replace(parts=list(copy.parts))


def entries_in(location):
    with contextlib.closing(open_source(location)) as source:
        return [it for chunk in source.reader(source.first_seq() - 1).chunks() for it in chunk]


def files_with(folder, text):
    found = (it for it in Path(folder).rglob("*") if it.is_file() and text in it.read_bytes())
    return sorted(str(it.relative_to(folder)) for it in found)

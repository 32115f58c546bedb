"""What a store holds, in forms that can be compared and searched."""

import contextlib
import io
from pathlib import Path

from durafold.log.reading import open_source, open_store
from durafold.log.transfer import Export, Import


def whole_base(base):
    return base and (copy := base.copy())._replace(parts=list(copy.parts))


def entries_in(location):
    with contextlib.closing(open_source(location)) as source:
        return [it for chunk in source.reader(source.first_seq() - 1).chunks() for it in chunk]


def files_with(folder, text):
    found = (it for it in Path(folder).rglob("*") if it.is_file() and text in it.read_bytes())
    return sorted(str(it.relative_to(folder)) for it in found)


def _quiet(done, total):
    pass


def exported(location):
    with contextlib.closing(open_source(location)) as source:
        return b"".join(Export(source).pieces(_quiet))


def load(location, export):
    given = Import(io.BytesIO(export), "the export")
    with contextlib.closing(open_store(location)) as store:
        store.load(given.header.log, given.base, given.chunks(_quiet), given.revisions)

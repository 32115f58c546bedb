"""`durafold export` and `import`."""

import contextlib
import os
import sys
from typing import IO

import click

from durafold import HistoryCompacted, Refused, UsageError
from durafold.log.location import shown
from durafold.log.reading import open_source, open_store
from durafold.log.store import Source
from durafold.log.transfer import Export, Header, Import
from durafold.words.amounts import counted
from durafold_projections.cli.apps import spare_app_option
from durafold_projections.cli.files import is_stream, writing
from durafold_projections.cli.options import json_option, location_options, resolve_data_dir
from durafold_projections.terminal import Progress, plain, to_json

_TRIES = 5


@click.command()
@click.argument("file", default="-", type=click.Path(allow_dash=True, readable=False))
@json_option
@spare_app_option
@location_options
def export(file: str, as_json: bool, config_file: str | None, data_dir: str | None) -> None:
    """Write the whole log as JSON lines, to FILE or to standard output.

    It is the log of one moment, also while others write. FILE appears whole or not at all.

    On a file system without O_TMPFILE, a killed export leaves FILE.*.partial.
    """
    if not os.path.basename(file) or os.path.isdir(file):
        raise UsageError(f"{file!r} can't take the export: name a file, such as backup.jsonl")
    source = open_source(resolve_data_dir(config_file, data_dir))
    try:
        if is_stream(file):
            with writing(file) as stream:
                _write(source, stream)
        else:
            _report("exported", _write_file(source, file), f"to {file}", as_json)
    except HistoryCompacted:
        raise Refused(
            "history_compacted",
            "the log was compacted faster than it could be exported, and the export is not whole: "
            "try again, to a file, or raise history_limit",
        ) from None


def _write(source: Source, stream: IO[bytes]) -> Header:
    whole = Export(source)
    with Progress("exporting") as progress:
        stream.writelines(whole.pieces((lambda done, total: None) if stream.isatty() else progress))
    return whole.header


def _write_file(source: Source, file: str) -> Header:
    with writing(file) as draft:
        for _ in range(_TRIES - 1):
            with contextlib.suppress(HistoryCompacted):
                return _write(source, draft)
            draft.seek(0)
            draft.truncate()
        return _write(source, draft)


@click.command("import")
@click.argument("file", type=click.File("rb"))
@json_option
@spare_app_option
@location_options
def import_(file: IO[bytes], as_json: bool, config_file: str | None, data_dir: str | None) -> None:
    """Fill an empty log from FILE, which `export` wrote; - is standard input.

    It takes all of the file or nothing, also if it is killed.

    A killed import leaves log.loading/ in the folder, which the next one clears away. A BOM or CRLF
    line endings do no harm.
    """
    location = resolve_data_dir(config_file, data_dir)
    whole = Import(file, "standard input" if file is sys.stdin.buffer else file.name)
    with contextlib.closing(open_store(location)) as store, Progress("importing") as progress:
        store.load(whole.header.log, whole.base, whole.chunks(progress), whole.revisions)
    _report("imported", whole.header, f"into {shown(location)}", as_json)


def _report(verb: str, header: Header, where: str, as_json: bool) -> None:
    first, count = header.first_seq, header.events
    if as_json:
        span = {"first_seq": first, "last_seq": header.last_seq}
        print(to_json({"log": header.log, "events": count, **span}))
    else:
        base = f" and the base snapshot at event {first - 1:,}" if first > 1 else ""
        print(plain(f"{verb} {counted(count, 'event')}{base} {where}"))

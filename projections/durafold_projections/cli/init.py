"""`durafold init`."""

import os
import re
import stat

import click

from durafold import Refused, UsageError
from durafold.supervisor.config import file as configs
from durafold.supervisor.config import loading, procfile
from durafold.words.amounts import counted
from durafold_projections.cli.options import json_option
from durafold_projections.init import from_procfile, from_supervisord
from durafold_projections.init.draft import Draft
from durafold_projections.terminal import plain, to_json

_USUAL = ("supervisord.conf", "etc/supervisord.conf", "supervisor.conf")


@click.command()
@click.argument("source", required=False)
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    default=configs.NAME,
    show_default=True,
    help="Where to write it, or - for standard output.",
)
@json_option
def init(source: str | None, output: str, as_json: bool) -> None:
    """Write a config from a supervisord.conf or a Procfile, and list what is not carried over.

    SOURCE is by default the one in this folder. Nothing is overwritten, and nothing is started.

    Variables may be secrets, so the config gets mode 0600 unless anybody may read the source.
    """
    is_printed = output == "-"
    file = configs.NAME if is_printed else output
    if not is_printed and os.path.lexists(file):
        raise _exists(file)
    if procfile.is_procfile(file):
        raise UsageError(f"a file named {file} would be read as a Procfile: end it with .toml")
    if not os.path.isdir(folder := os.path.dirname(file) or "."):
        raise UsageError(f"there is no folder {folder}")
    source = source or _find()
    convert = from_procfile.convert if _is_procfile(source) else from_supervisord.convert
    draft = convert(source, folder)
    text = draft.toml()
    warnings = _check(file, text, source)
    if not is_printed:
        _write(file, text, draft.sources)
    if as_json:
        notes = [{"place": it.place, "text": it.text} for it in draft.notes]
        found = {"file": None if is_printed else file, "processes": list(draft.processes)}
        found_too = {"not_carried_over": notes, "warnings": warnings}
        click.echo(to_json({**found, **found_too, **({"config": text} if is_printed else {})}))
        return
    if is_printed:
        click.echo(text.encode(), nl=False)
    for line in _report(draft, None if is_printed else file, warnings):
        click.echo(plain(line), err=is_printed)


def _find() -> str:
    found = [*filter(os.path.isfile, _USUAL), *filter(None, [procfile.find()])]
    if len(found) > 1:
        raise UsageError(f"name the one to read: this folder has {' and '.join(found)}")
    if not found:
        raise UsageError(
            "there is no supervisord.conf or Procfile here: name one, as in "
            "`durafold init /etc/supervisor/supervisord.conf`"
        )
    return found[0]


def _is_procfile(file: str) -> bool:
    if not os.path.isfile(file):
        what = "is not a file" if os.path.exists(file) else "does not exist"
        raise UsageError(f"{file} {what}: name a supervisord.conf or a Procfile")
    if procfile.is_procfile(file) or file.endswith((".conf", ".ini")):
        return procfile.is_procfile(file)
    return not re.search(r"(?:^|[\r\n])[ \t]*+\[", configs.read_text(file))


def _check(file: str, text: str, source: str) -> list[str]:
    """Returns the warnings that `up` would give."""
    try:
        if len(text.encode()) > configs.MOST_BYTES:
            raise configs.ConfigError(f"it would have over {configs.MOST_BYTES:,} bytes")
        document = configs.parse(file, text)
        return list(loading.check(file, document, configs.DEFAULT_DATA_DIR, "none").warnings)
    except configs.ConfigError as error:
        why = f"{source} gives no sound config, so nothing was written:\n{error}"
        raise configs.ConfigError(why) from None


def _write(file: str, text: str, sources: list[str]) -> None:
    """Variables may be secrets, so it is private unless anybody may read every source."""
    is_public = all(os.stat(it).st_mode & stat.S_IROTH for it in sources)
    try:
        descriptor = os.open(
            file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 if is_public else 0o600
        )
    except FileExistsError:
        raise _exists(file) from None
    try:
        with open(descriptor, "wb") as out:
            out.write(text.encode())
    except BaseException:
        os.unlink(file)
        raise


def _exists(file: str) -> Refused:
    return Refused(
        "config_exists", f"{file} exists, and is left alone: use -o FILE, or -o - to print the new"
    )


def _report(draft: Draft, file: str | None, warnings: list[str]) -> list[str]:
    lines = []
    if file:
        count = counted(len(draft.processes), "process", "processes")
        lines.append(f"wrote {file} from {draft.sources[0]}: {count}")
    alike: dict[tuple[str, str], list[str]] = {}
    for note in draft.notes:
        section, _, key = note.place.partition("] ")
        alike.setdefault((key, note.text), []).append(f"{section}]" if key else section)
    lines += ["not carried over:"] if alike else []
    for (key, text), sections in alike.items():
        lines.append(f"  {' '.join(filter(None, [*sections, key]))}: {text}")
    lines += [f"warning: {warning}" for warning in warnings]
    if file:
        named = "" if file == configs.NAME else f" -c {file}"
        lines.append(f"read it, then run `durafold check{named}` and `durafold up{named}`")
    return lines

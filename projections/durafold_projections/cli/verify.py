"""`durafold verify`."""

from collections.abc import Iterator

import click

from durafold import CorruptLog, MachineFault, Refused, Stranded, UnreadableEvent, UsageError
from durafold.log.reading import open_source
from durafold.words.amounts import counted
from durafold_projections.cli.apps import app_option, load_apps
from durafold_projections.cli.options import json_option, location_options, resolve_data_dir
from durafold_projections.terminal import Progress, plain, to_json
from durafold_projections.verify.dry_run import DryRun, Lacking, Outlook, dry_run
from durafold_projections.verify.table_check import overdue_scrub
from durafold_projections.verify.text import outlook_lines

_CODES = {"unreadable": UnreadableEvent.code, "failing": MachineFault.code}


@click.command()
@json_option
@app_option
@click.option(
    "--against",
    metavar="MODULE:ATTR",
    multiple=True,
    help="The code that runs now, to compare every state with.",
)
@click.option(
    "--without",
    metavar="MACHINE",
    multiple=True,
    help="A machine that --app may lack, since another program has it or it is retired.",
)
@click.option("--may-erase", is_flag=True, help="Let new code's `retain` erase instances at once.")
@click.option(
    "-n", "limit", type=click.IntRange(1), default=10, metavar="N", help="List N of each kind [10]."
)
@location_options
def verify(
    as_json: bool,
    apps: tuple[str, ...],
    against: tuple[str, ...],
    without: tuple[str, ...],
    may_erase: bool,
    limit: int,
    config_file: str | None,
    data_dir: str | None,
) -> None:
    """Check every checksum, and try new code on the log.

    It changes nothing, and exits 3 on damage. For the machines of --app and the built-in ones, it
    says what can't be read, which states would change, and what would become of each effect in
    flight. It exits 1 if anything would be stranded or lost, an invariant is broken, the table
    of instances differs from the log, or a scrub is overdue.

    An effect is kept, withdrawn, closed (as a replaced timer is), opened with a new key, back with
    its old key, or left waiting for newer code.

    Without --against, states are compared with those that an engine last saved, which it does after
    10,000 events, or 1,000 when it closes. Of an instance with later events it can't tell. The
    modules of --against that differ need other names than the new code's.
    """
    machines, present = load_apps(apps), load_apps(against)
    given = {it.name for it in machines}
    if astray := sorted({it.name for it in present} - given):
        raise UsageError(f"--against has {', '.join(astray)}, and --app has nothing to compare")
    try:
        source = open_source(resolve_data_dir(config_file, data_dir))
        with Progress("replaying") as progress:
            found = dry_run(source, machines, present, limit, progress)
    except CorruptLog as damage:
        if as_json:
            where = {"file": damage.file, "offset": damage.offset, "problem": damage.problem}
            print(to_json({"ok": False, "damage": where}))
        raise
    lost = [it for it in found.lacking if machines and it.machine not in without]
    overdue = overdue_scrub(source)
    first = next(_failures(found, lost, set() if may_erase else given), None)
    failures = [it for it in (first, found.damage, overdue) if it]
    failure = failures[0] if failures else None
    for other in failures[1:]:
        click.echo(plain(f"durafold: {other}"), err=True)
    for it in found.machines if lost else ():
        if it.machine in given and not it.instances:
            click.echo(
                f"durafold: this log has no event of {it.machine}. If that machine was renamed, "
                "give it its old name back: its events are stored under that",
                err=True,
            )
    if as_json:
        print(to_json(_report(found, failure) | {"scrub_overdue": overdue is not None}))
    else:
        print(*_lines(found, given, lost, failure), sep="\n", flush=True)
    if failure is not None:
        raise failure


def _failures(found: DryRun, lost: list[Lacking], guarded: set[str]) -> Iterator[Refused]:
    for it in found.machines:
        for one in it.stranded.first:
            which = counted(it.stranded.count, "instance")
            said = f"{which} of {it.machine} would be stranded. The first is {one.key!r}"
            yield Refused(_CODES.get(one.reason, Stranded.code), f"{said}: {one.problem}")
        yield from (Refused("invariant_broken", one.problem) for one in it.broken.first)
        if left := it.effects["left"].count:
            said = f"{counted(left, 'effect')} of {it.machine} would wait for newer code"
            yield Refused(Stranded.code, said)
        if it.erased.count and it.machine in guarded and not it.known:
            yield Refused(
                "would_erase",
                f"{counted(it.erased.count, 'instance')} of {it.machine} would be erased at once, "
                "for good. If `final` and `retain` are meant to do that, give --may-erase",
            )
    if lost:
        yield Refused(
            "machine_not_loaded",
            f"--app lacks {', '.join(it.machine for it in lost)}. For a machine that another "
            "program has, or that is retired, give --without MACHINE",
        )


def _report(found: DryRun, failure: Refused | None) -> dict[str, object]:
    return {
        "ok": failure is None,
        "events": found.last_seq - found.first_seq + 1,
        "first_seq": found.first_seq,
        "last_seq": found.last_seq,
        "replayed": [it.machine for it in found.machines],
        "not_loaded": [it.machine for it in found.lacking],
        "machines": found.machines,
        "lacking": found.lacking,
        "table_damaged": found.damage is not None,
        **({"error": {"code": failure.code, "message": str(failure)}} if failure else {}),
    }


def _lines(
    found: DryRun, given: set[str], lost: list[Lacking], failure: Refused | None
) -> Iterator[str]:
    first, count = found.first_seq, found.last_seq - found.first_seq + 1
    base = f", after a base snapshot at event {first - 1}" if first > 1 else ""
    yield f"{'' if failure else 'ok: '}{counted(count, 'event is', 'events are')} sound{base}"
    if found.machines:
        yield f"replayed, with invariants: {', '.join(it.machine for it in found.machines)}"
    if skipped := [it.machine for it in found.lacking if it not in lost]:
        yield f"checksums only, for want of --app: {plain(', '.join(skipped))}"
    for it in lost:
        has = f"{counted(it.instances, 'instance')} and {counted(it.effects, 'effect')} in flight"
        yield plain(f"--app lacks {it.machine}, which has {has}")
    for outlook in found.machines:
        if outlook.machine in given or _is_troubled(outlook):
            yield from ("", *outlook_lines(outlook))


def _is_troubled(it: Outlook) -> bool:
    return bool(it.stranded.count or it.broken.count or it.effects["left"].count)

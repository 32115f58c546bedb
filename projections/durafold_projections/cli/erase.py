"""`durafold erase`."""

import os

import click
import trio

from durafold import Error, Refused, UsageError
from durafold.core import notices
from durafold.core.machine import AnyMachine
from durafold.log.instances import Instance
from durafold.log.location import is_url
from durafold.log.reading import open_source
from durafold.log.store import Source
from durafold.runtime.commit.batch import Batch, Name, NextBatch
from durafold.runtime.commit.request import Request
from durafold.runtime.erasing import erase_one, saying_what_is_gone
from durafold.runtime.front_ends.arguments import check_name
from durafold.runtime.front_ends.wiring import Options, running
from durafold.supervisor.words import WORDS
from durafold_projections.cli.apps import spare_app_option
from durafold_projections.cli.machines import built_in_of, unknown_machine
from durafold_projections.cli.options import json_option, location_options, resolve_data_dir
from durafold_projections.history.selecting import select
from durafold_projections.history.stored import machine_names, microseconds
from durafold_projections.terminal import plain, to_json

_REMAINS = (
    "the key, and the times and number of its events",
    "backups, earlier exports, and what projections, handlers and other instances have kept",
)
_ON_A_DISK = "freed blocks of the disk, until they are reused"
_ON_A_SERVER = "PostgreSQL's dead rows and WAL, until they are reused, and its archives"
_MOST_NAMED = 10


@click.command()
@click.argument("machine", required=False)
@click.argument("keys", nargs=-1, metavar="KEY...")
@click.option("--force", is_flag=True, help="Drop the effects that are pending.")
@click.option("--finish", is_flag=True, help="Erase nothing new: only finish a scrub that is owed.")
@json_option
@spare_app_option
@location_options
def erase(
    machine: str | None,
    keys: tuple[str, ...],
    force: bool,
    finish: bool,
    as_json: bool,
    config_file: str | None,
    data_dir: str | None,
) -> None:
    """Take instances out of the log for good.

    It returns once their data is in none of the log's files. Engines may keep running.

    It needs no code, and is safe to repeat. If a key is unknown, the others are erased and it exits
    1. A key that is used again begins from the initial state. `why` tells who erased an instance,
    until that event is compacted.
    """
    if (machine is not None) if finish else not keys:
        raise UsageError("give a MACHINE and at least one KEY, or else --finish")
    name = "" if machine is None else check_name("a machine's name", machine)
    wanted = list(dict.fromkeys(check_name("a key", it) for it in keys))
    location = resolve_data_dir(config_file, data_dir)
    source = open_source(location)  # An engine would create a log that is missing.
    if wanted and name not in (known := machine_names(source)):
        raise unknown_machine(name, known)
    was_owed = source.erasing() is not None
    code = built_in_of(source, name) if wanted else None
    erased, failure = trio.run(_erase, location, code, [(name, it) for it in wanted], force)
    if failure is not None and not erased:
        raise failure
    rest = [] if failure else [it for it in wanted if it not in erased]
    earlier = [it for it in rest if _was_erased(source, name, it)]
    unknown = sorted(set(rest).difference(earlier))
    if unknown:
        listed = ", ".join(repr(it[:200]) for it in unknown[:_MOST_NAMED])
        failure = Refused("unknown_instance", f"this log has no {name} with the key {listed}")
    remains = [*_REMAINS, _ON_A_SERVER if is_url(location) else _ON_A_DISK]
    if as_json:
        error = {"error": {"code": failure.code, "message": str(failure)}} if failure else {}
        found = {"erased": list(erased), "already_erased": earlier, "unknown": unknown}
        print(to_json(found | {"finished_scrub": was_owed, "remains": remains} | error))
    else:
        for key, dropped in erased.items():
            print(plain(f"erased {name} {key}{f', and dropped {dropped}' if dropped else ''}"))
        for key in earlier:
            print(plain(f"{name} {key} was already erased"))
        if was_owed or finish:
            print("finished the scrub that was owed" if was_owed else "no scrub is owed")
        if erased or earlier:
            print("What remains:", *remains, sep="\n  ")
    if failure is not None:
        raise failure


async def _erase(
    location: str, code: AnyMachine | None, names: list[Name], force: bool
) -> tuple[dict[str, str], Error | None]:
    """By key, the effects that each erasure dropped; and why the rest were not made."""
    cause = f"erase by pid {os.getpid()}, uid {os.geteuid()}"

    def check(batch: Batch, name: Name) -> str:
        if batch.entries:
            raise NextBatch
        if (instance := batch.stored(name)) is None:
            return ""
        if code is not None and (why := _why_kept(code, instance)):
            raise Refused("in_use", f"{name[0]} {name[1]!r} can't be erased, even by force: {why}")
        owed = ", ".join(sorted({it.effect for it in (instance.owed or {}).values()}))
        if owed and not force:
            advice = "let that end first, or give --force, which drops it"
            raise Refused("effects_pending", f"{name[0]} {name[1]!r} still owes {owed}: {advice}")
        return owed

    def check_all(batch: Batch) -> list[str]:
        return [check(batch, it) for it in names]

    def commit(batch: Batch, name: Name) -> tuple[str, bool]:
        return check(batch, name), erase_one(batch, name, force, cause, microseconds())

    erased, failure = {}, None
    options = Options(
        location, [code] if code else [], run_effects=False, every_effect=True, guest=True
    )
    async with running(options) as runtime, runtime.eraser.alone() as upkeep:
        try:
            await runtime.pipeline.call(Request(check_all))  # So that a refusal spares them all.
            for name in names:
                dropped, existed = await runtime.pipeline.call(Request(commit, (name,)))
                if existed:
                    erased[name[1]] = dropped
        except Refused as refusal:
            failure = refusal
        with saying_what_is_gone([it for it in names if it[1] in erased]):
            await runtime.eraser.scrub(upkeep)
        if names and not erased and failure is None:  # Their only commits may have been torn.
            upkeep.drop_copies()
    return erased, failure


def _why_kept(machine: AnyMachine, instance: Instance) -> str | None:
    """Of a built-in machine. None if it may go."""
    if instance.fault is not None:
        return "this durafold can't read it, so it may be in use"
    owing = "its effects have yet to end" if instance.owed else None
    return WORDS[machine].in_use(instance.state) or owing


def _was_erased(source: Source, machine: str, key: str) -> bool:
    chunks = select(source, machine, key)
    return any(it.type == notices.ERASED for entries in chunks for it in entries)

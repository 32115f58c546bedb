"""`durafold settle`."""

import os
from typing import TYPE_CHECKING

import click

from durafold import Refused, UsageError
from durafold.core.notices import EffectSettled
from durafold.log.instances import Instance
from durafold.log.reading import open_source
from durafold.log.store import Source
from durafold.log.table.cache import Cache
from durafold.log.table.schema import STRANDED
from durafold.runtime.front_ends.arguments import check_name
from durafold.words.amounts import counted
from durafold_projections.cli.apps import spare_app_option
from durafold_projections.cli.options import json_option, location_options, resolve_data_dir
from durafold_projections.history.stored import Present, instances
from durafold_projections.rollout import text as render
from durafold_projections.rollout.doubts import (
    Doubt,
    as_different,
    as_same,
    doubt_of,
    require_one_kind,
)
from durafold_projections.rollout.report import strand_of
from durafold_projections.terminal import plain, to_json

if TYPE_CHECKING:
    from durafold.runtime.commit.batch import Batch

_MOST_SHOWN = 20

_Ruling = tuple[Doubt, list[EffectSettled]]


@click.command()
@click.argument("machine")
@click.argument("key", required=False)
@click.option("--same", is_flag=True, help="The wanted effect is the one in flight: keep its key.")
@click.option("--different", is_flag=True, help="It is other work: give it a key of its own.")
@click.option(
    "--by",
    metavar="FIELD",
    multiple=True,
    help="Pair the effects that agree in FIELD, or in OLD=NEW if it was renamed. May be repeated.",
)
@click.option(
    "--effect",
    "only",
    metavar="IDEMPOTENCY_KEY",
    multiple=True,
    help="Only the effect in flight that has this key. May be repeated.",
)
@json_option
@spare_app_option
@location_options
def settle(
    machine: str,
    key: str | None,
    same: bool,
    different: bool,
    by: tuple[str, ...],
    only: tuple[str, ...],
    as_json: bool,
    config_file: str | None,
    data_dir: str | None,
) -> int:
    """Say whether effects that a change of code left in doubt are the same work.

    It is for the instance KEY, or for all of MACHINE's. With neither --same nor --different, it
    shows what is in doubt, and changes nothing.
    """
    if same and different:
        raise UsageError("give --same or --different, not both")
    if by and not same:
        raise UsageError("--by says how --same pairs the effects: give that too")
    for name in (machine, *([] if key is None else [key])):
        check_name("a name", name)
    location = resolve_data_dir(config_file, data_dir)
    doubts = _find(open_source(location), machine, key, only)
    if not same and not different:
        _show(doubts, as_json)
        return 0
    if not only:
        require_one_kind(doubts)
    # All are paired first, so that a refusal leaves every instance as it was.
    rulings = [(it, as_same(it, by) if same else as_different(it)) for it in doubts]
    done = _commit(location, rulings, only) if rulings else []
    _tell(done, len(rulings) - len(done), as_json)
    return int(len(done) < len(rulings))


def _find(source: Source, machine: str, key: str | None, only: tuple[str, ...]) -> list[Doubt]:
    def read(cache: Cache) -> tuple[bool, dict[str, Instance]]:
        if key is None:
            return any(instances(cache, machine)), dict(instances(cache, machine, STRANDED))
        return (True, {key: it}) if (it := cache.get(machine, key)) else (False, {})

    is_known, found = Present(source, [machine]).read(read)
    if not is_known and (key is not None or not source.read_revisions().of(machine)):
        which = "" if key is None else f" with the key {key!r}"
        raise Refused("unknown_instance", f"this log has no instance of {machine!r}{which}")
    strand = None if key is None else strand_of(machine, key, found[key])
    if strand is not None and strand.reason != "uncertain":
        raise Refused("not_in_doubt", f"no effect is in doubt here. {strand}")
    doubts = [it for key in sorted(found) if (it := doubt_of(machine, key, found[key], only))]
    if unknown := set(only).difference(*(it.in_flight for it in doubts)):
        raise Refused("not_in_doubt", f"no effect in doubt has the key {min(unknown)[:200]!r}")
    return doubts


def _show(doubts: list[Doubt], as_json: bool) -> None:
    if as_json:
        print(to_json({"doubts": [render.doubt_object(it) for it in doubts]}))
        return
    for it in doubts[:_MOST_SHOWN]:
        print(*render.doubt_lines(it), "", sep="\n")
    if not doubts:
        print("no effect is in doubt")
        return
    shown = f", of which {_MOST_SHOWN} are shown" if len(doubts) > _MOST_SHOWN else ""
    print(
        f"{counted(len(doubts), 'instance is', 'instances are')} in doubt{shown}. Give --same to "
        "keep the keys in flight, or --different to run the wanted effects under new keys"
    )


def _tell(done: list[_Ruling], overtaken: int, as_json: bool) -> None:
    verdicts = [(doubt, it) for doubt, some in done for it in some]
    if as_json:
        settled = [render.verdict_object(*it) for it in verdicts]
        print(to_json({"settled": settled, "overtaken": overtaken}))
    elif verdicts or overtaken:
        for it in verdicts[:_MOST_SHOWN]:
            print(render.verdict_line(*it))
        print(f"settled {counted(len(verdicts), 'effect')} of {counted(len(done), 'instance')}")
    else:
        print("no effect is in doubt")
    if overtaken:
        note = f"{counted(overtaken, 'instance')} changed meanwhile: look again"
        click.echo(plain(f"durafold: not settled, since {note}"), err=True)


def _commit(location: str, rulings: list[_Ruling], only: tuple[str, ...]) -> list[_Ruling]:
    """Returns those whose doubts, under the lock, were still as they had been read."""
    import trio  # Here, since showing the doubts does without it.

    from durafold.runtime.commit.batch import FULL_BYTES
    from durafold.runtime.commit.request import Request
    from durafold.runtime.front_ends.wiring import Options, running

    cause = f"settle by pid {os.getpid()}, uid {os.geteuid()}"

    def fill(batch: "Batch", start: int) -> tuple[int, list[_Ruling]]:
        taken = []
        while start < len(rulings) and batch.size < FULL_BYTES:
            doubt, verdicts = rulings[start]
            name = (doubt.machine, doubt.key)
            if doubt_of(*name, batch.instance(name), only) == doubt:
                batch.settle_doubts(name, verdicts, cause)
                taken.append(rulings[start])
            start += 1
        return start, taken

    async def commit() -> list[_Ruling]:
        start, done = 0, []
        async with running(Options(location, [], every_effect=True, guest=True)) as runtime:
            while start < len(rulings):
                start, taken = await runtime.pipeline.call(Request(fill, (start,)))
                done += taken
        return done

    return trio.run(commit)

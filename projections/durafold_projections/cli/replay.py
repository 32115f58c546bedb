"""`durafold replay`."""

import sys
from contextlib import nullcontext

import click

from durafold import Refused, UsageError
from durafold.log.reading import open_source
from durafold.log.store import Source
from durafold_projections.cli.apps import (
    app_option,
    load_apps,
    load_projection,
    note_unloaded,
    note_unmatched,
    projection_option,
)
from durafold_projections.cli.files import is_stream
from durafold_projections.cli.options import json_option, location_options, resolve_data_dir
from durafold_projections.cli.points import POINT, instance_options
from durafold_projections.cli.post_mortem import PostMortem, pdb_option
from durafold_projections.history.changes import as_data
from durafold_projections.history.conditions import Condition, fields_of
from durafold_projections.history.replay import History, Step
from durafold_projections.history.selecting import Point, end_of, resolve, resolve_start, select
from durafold_projections.history.text import (
    EventLines,
    result_lines,
    state_lines,
    states_json,
    step_lines,
    step_object,
)
from durafold_projections.terminal import Progress, plain, to_json, wants_colour

_COMPANIONS = {
    "--html": {"--at", "--machine", "--key", "--pdb"},
    "--projection": {"--at", "--pdb"},
}
"""The only options that go with these."""


@click.command()
@click.option("--at", type=POINT, help="Stop after this event, or at this time.")
@instance_options
@click.option("--step", is_flag=True, help="Show each event, and what it changed.")
@click.option(
    "--until",
    metavar="FIELD=VALUE",
    multiple=True,
    help="Stop at the first event after which this holds. If repeated, all must.",
)
@click.option("--since", type=POINT, help="Where --step and --until begin.")
@click.option("--check", is_flag=True, help="Stop at the first event that breaks an invariant.")
@pdb_option
@projection_option("Print the result of")
@click.option("--html", metavar="FILE", help="Write a timeline, as one page.")
@json_option
@app_option
@location_options
def replay(
    at: Point | None,
    machine: str | None,
    key: str | None,
    step: bool,
    until: tuple[str, ...],
    since: Point | None,
    check: bool,
    debug: bool,
    projection_name: str | None,
    html: str | None,
    as_json: bool,
    apps: tuple[str, ...],
    config_file: str | None,
    data_dir: str | None,
) -> None:
    """Rebuild every instance's state from the events, and print it.

    A POINT is a sequence number, or a time such as 14:05, 2026-03-01T14:05:30Z, or 10m for ten
    minutes ago.

    FIELD is a path into the state, such as lines[-1] or run.child.pid, or into the event, such as
    event.type or event.data.code. A process also has phase, and a flow has result and
    arguments.NAME. VALUE is JSON or bare text. If no event matches, it exits 1.

    --check tests invariants after each command, since nobody sees a state between two of its
    events. In a damaged log, --at can still show what lies before the damage.
    """
    _check_options(click.get_current_context())
    conditions = [Condition(text) for text in until]
    machines = load_apps(apps)
    projection = None if projection_name is None else load_projection(projection_name)
    source = open_source(resolve_data_dir(config_file, data_dir))
    with Progress("seeking") as progress:
        end = None if at is None else resolve(source, at, machine, key, progress)
        start = None if since is None else resolve_start(source, since, machine, key, progress)
    if html is not None:
        from durafold_projections.cli.timeline import write_timeline

        # A report would end up in a page that goes to standard output.
        with nullcontext() if is_stream(html) else PostMortem(source, machines, as_json, debug):
            write_timeline(
                source, machines, html, machine=machine, key=key, until=end, as_json=as_json
            )
        return
    end = end_of(source) if end is None else end
    with PostMortem(source, machines, as_json, debug):
        if projection is not None:
            from durafold.log.projections.projecting import Run

            with Progress("replaying") as progress:
                data = as_data(Run(projection, source, None, progress).advance(end))
            table = result_lines(data, wants_colour(), ":" not in (projection_name or ""))
            print(to_json(data) if as_json else "\n".join([f"after event {end}", *table]))
            return
        with Progress("replaying") as progress:
            history = History(
                source,
                machines,
                machine,
                key,
                every_effect=step,
                check=check,
                flows=not check,
                progress=progress,
            )
            if step or conditions:
                history.advance(min(max(start or 0, history.first - 1), end))
                lines = _lines(source, machine, key, history.fold.seq, end)
                match = _walk(history, end, conditions, step, as_json, lines, progress)
            else:
                history.advance(end)
    note_unloaded(history.unloaded)
    note_unmatched(history, machine, key)
    if conditions:
        if match is None:
            raise _never_met(conditions, history, end)
        met = plain(" and ".join(it.text for it in conditions))
        sys.stdout.flush()
        click.echo(f"durafold: {met} at event {match.entry.seq}", err=True)
        if not step and not as_json:
            _print_step(match, lines, as_json)
    if check:
        click.echo(f"durafold: {_verdict(history)}", err=True)
    if not step:
        _print_states(history, as_json)


def _check_options(ctx: click.Context) -> None:
    shared = {"--json", "--app", "--config", "--data-dir"}
    given = {
        param.opts[-1]
        for param in ctx.command.params
        if ctx.get_parameter_source(param.name or "") is click.core.ParameterSource.COMMANDLINE
    }
    for option, companions in _COMPANIONS.items():
        if option in given and (others := given - companions - shared - {option}):
            raise UsageError(f"{option} does not go with {', '.join(sorted(others))}")
    if "--since" in given and not given & {"--step", "--until"}:
        raise UsageError("--since says where --step or --until begins: give one of those too")


def _lines(
    source: Source, machine: str | None, key: str | None, after: int, end: int
) -> EventLines:
    lines = EventLines(wants_colour(), end)
    lines.measure(next(select(source, machine, key, after=after, until=end), []))
    return lines


def _walk(
    history: History,
    end: int,
    conditions: list[Condition],
    show: bool,
    as_json: bool,
    lines: EventLines,
    progress: Progress,
) -> Step | None:
    """The step that meets the conditions, if there are any and one does."""
    match = None

    def meets(step: Step) -> bool:
        nonlocal match
        match = step if all(condition.holds(step) for condition in conditions) else None
        return match is not None

    for step in history.steps(end, meets if conditions else None):
        if show:
            progress.make_way()
            _print_step(step, lines, as_json)
    return match


def _print_step(step: Step, lines: EventLines, as_json: bool) -> None:
    if as_json:
        print(to_json(step_object(step)))
    else:
        lines.measure([step.entry])
        print("\n".join(step_lines(step, lines)))


def _print_states(history: History, as_json: bool) -> None:
    if as_json:
        print(states_json(history.fold))
        return
    print(f"after event {history.fold.seq}")
    for line in state_lines(history.fold, wants_colour()):
        print(line)


def _verdict(history: History) -> str:
    tables = history.fold.tables
    checked = sorted(
        it.name for it in history.machines if it.invariants and tables[it.name].instances
    )
    if not checked:
        return "none of the machines that were replayed has an invariant"
    return f"the invariants of {', '.join(checked)} hold up to event {history.fold.seq}"


def _never_met(conditions: list[Condition], history: History, end: int) -> Refused:
    wanted = " and ".join(it.text for it in conditions)
    message = f"no event up to {end} leads to {wanted}"
    if not all(it.is_known_to(history.machines) for it in conditions):
        fields = sorted({name for machine in history.machines for name in fields_of(machine)})
        message += f": no state has such a field. They have: {', '.join(fields) or 'none'}"
    return Refused("never_met", message)

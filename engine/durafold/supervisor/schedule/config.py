"""The keys `schedule` and `autostart` of a process.

A process with `autostart = false` that was started follows its `restart` rule, and unless it is a
task, `up` restarts it for a changed config. At a deploy or a rollback it stays stopped if it was,
and otherwise starts in the new release and has to get ready. But a companion task that is running
finishes in the old release, and does not start in the new one.
"""

from collections.abc import Mapping
from typing import Any

from durafold import Refused, UsageError, replace
from durafold.kits.schedule.cron import Cron
from durafold.supervisor.config import values
from durafold.supervisor.config.plan import Service
from durafold.supervisor.config.values import Checker, Key, Mistake, Readers, meant
from durafold.supervisor.process.state import Timing
from durafold.supervisor.schedule.zone import local_zone


def _checked(expression: str, zone: str) -> None:
    try:
        Cron(expression, zone)
    except UsageError as error:
        raise Mistake(str(error)) from None


def _cron(value: object) -> str:
    if not isinstance(value, str):
        raise Mistake('give a cron expression in quotes, such as "0 3 * * *"')
    if value.strip().lower() == "@reboot":
        raise Mistake("to run it whenever the supervisor starts, write task = true in its place")
    _checked(expression := " ".join(value.split()), "UTC")
    return expression


def _zone(value: object) -> str:
    if not isinstance(value, str):
        raise Mistake('give a time zone in quotes, such as "Europe/Berlin" or "UTC"')
    _checked("@daily", value)
    return value


PROCESS: Readers = {
    "schedule": lambda value: value if isinstance(value, dict) else {"cron": _cron(value)},
    "autostart": values.flag,
}
_SCHEDULE: Readers = {"cron": _cron, "zone": _zone, "overlap": values.flag}

_NOT_WITH_A_SCHEDULE = {
    "replicas": "a scheduled task runs once at each time: remove this key",
    "autostart": "a scheduled task never runs at `up`: remove this key. "
    "`durafold stop` pauses its schedule",
}


def with_defaults(processes: Mapping[str, Any]) -> dict[str, Any]:
    """The `[process]` table, with what a schedule implies. It comes before any check.

    Where there are releases, a scheduled task is a companion in them unless it says otherwise. So
    is one that says "singleton": its runs don't overlap anyway, and it must not hold up a switch.
    """
    tables = {name: it for name, it in processes.items() if isinstance(it, dict)}
    has_releases = any(
        it.get("policy", "service") != "service" or it.get("per_release") for it in tables.values()
    )
    completed = dict(processes)
    for name, written in tables.items():
        if "schedule" in written and written.get("policy") != "proxied":
            completed[name] = table = {"task": True, "essential": False, **written}
            if table.get("per_release") is True and table.get("policy", "service") == "service":
                table |= {"per_release": False, "policy": "companion"}
            if has_releases and table.get("policy") in (None, "singleton"):
                table["policy"] = "companion"
    return completed


def read(checker: Checker, key: Key, own: Mapping[str, Any], service: Service) -> Service:
    """`own` has the sound entries of the process's table."""
    policy = replace(service.policy, autostart=own.get("autostart", True))
    if "schedule" in own:
        for name in sorted(_NOT_WITH_A_SCHEDULE.keys() & own.keys()):
            checker.note((*key, name), _NOT_WITH_A_SCHEDULE[name])
        if policy.role == "proxied":
            checker.note((*key, "schedule"), "a proxied process can't have one: remove this key")
        elif not own.get("task"):
            checker.note((*key, "task"), "what runs by a schedule is a task: remove this key")
        timing = _timing(checker, (*key, "schedule"), own["schedule"])
        policy = replace(policy, autostart=False, schedule=timing)
    elif policy.role == "proxied" and not policy.autostart:
        fix = "a deploy would switch the traffic to nothing: remove this key"
        checker.note((*key, "autostart"), fix)
    return replace(service, policy=policy)


def _timing(checker: Checker, key: Key, written: dict[str, Any]) -> Timing:
    own = checker.read(key, written, _SCHEDULE)
    if not any(meant(name, _SCHEDULE) == "cron" for name in written):
        checker.note((*key, "cron"), 'this key is missing: add cron = "0 3 * * *"')
    if "zone" not in written:
        try:
            local_zone()
        except Refused as refusal:
            checker.note(key, str(refusal))
    return Timing(own.get("cron", ""), own.get("zone", ""), own.get("overlap", False))


def relate(checker: Checker, services: Mapping[str, Service]) -> None:
    """Checks `after`."""
    for name, service in services.items():
        for other in filter(services.__contains__, service.policy.after):
            if services[other].policy.schedule:
                fix = f"remove {other!r}: nothing can come after a scheduled task"
                checker.note(("process", name, "after"), fix)

"""The examinations of `doctor`. Each only looks, and says what to do about what it finds.

For a PostgreSQL URL, only the log, its effects, the server and the hosts are examined.
"""

import contextlib
import os
import re
import resource
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct

from durafold.core.errors import Error, Refused
from durafold.log.file.ownership import require_own
from durafold.log.named_revisions import NamedRevisions
from durafold.log.store import Source
from durafold.log.table.database import TableDamaged, TableLost
from durafold.os.inotify import Inotify
from durafold.os.processes import ports, tree
from durafold.supervisor import layout
from durafold.supervisor.config import obstacles
from durafold.supervisor.config.plan import Config, Plan
from durafold.supervisor.control.client import Client
from durafold.supervisor.instance.replicas import version
from durafold.supervisor.instance.replicas.address import ReplicaError
from durafold.supervisor.owner import data_folder, up_down
from durafold.supervisor.process.rules import family
from durafold.words.amounts import counted
from durafold_projections.history.selecting import Report
from durafold_projections.rollout.report import Rollout
from durafold_projections.status.instances import replication_troubles
from durafold_projections.top.vitals import Vitals
from durafold_projections.verify import table_check

if TYPE_CHECKING:
    from durafold.log.postgres.source import PostgresSource

_LOW_SPACE, _NO_SPACE = 512 << 20, 1 << 20
_MOST_LISTED = 10
_PING_PATIENCE = 5.0
_FLEETING = ("tmpfs", "ramfs")
_REMOTE = re.compile(r"nfs\d?|cifs|smb3|9p|virtiofs|vboxsf|ceph|fuse\.(?!fuse-overlayfs).*")

Level = Literal["ok", "warning", "problem"]


class Finding(Struct, frozen=True):
    topic: str
    level: Level
    detail: str


def _listed(
    topic: str, level: Level, details: list[str], rest: str = "", unlisted: int = 0
) -> Iterator[Finding]:
    details = list(dict.fromkeys(details))  # A process's two streams fail in the same words.
    yield from (Finding(topic, level, detail) for detail in details[:_MOST_LISTED])
    if more := max(len(details) - _MOST_LISTED, 0) + unlisted:
        yield Finding(topic, level, f"and {more:,} more{rest}")


def of_system(plan: Plan | None) -> Iterator[Finding]:
    count = plan.process_count if plan else 0
    try:
        blocked = tree.why_signals_fail()
        up_down.require_descriptors(count)
    except OSError as error:
        yield Finding("system", "problem", f"pidfds don't work ({error}): use Linux 5.3 or later")
    except Error as error:
        yield Finding("system", "problem", str(error))
    else:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        if blocked:
            yield Finding("system", "problem", tree.SIGNALS_BLOCKED.format(blocked))
        else:
            yield Finding("system", "ok", f"pidfds work, and {limit:,} files may be open")
    try:
        Inotify().close()
    except OSError as error:
        advice = "raise fs.inotify.max_user_instances"
        yield Finding("system", "warning", f"inotify fails ({error.strerror}): {advice}")


def of_config(config: Config) -> Iterator[Finding]:
    yield Finding("config", "ok", "it is valid")
    yield from _listed("config", "warning", [*config.warnings, *obstacles.obstacles(config.plan)])


def of_ports(plan: Plan, status: dict[str, Any] | None) -> Iterator[Finding]:
    """Of the fixed ports that no process of ours has."""
    ours = {row["port"] for row in status["processes"] if row["pid"]} if status else set()
    taken = [
        f"{name}: port {wanted.low} is taken, or needs a privilege"
        for name, service in plan.services.items()
        if (wanted := service.policy.ports) and wanted.low == wanted.high
        if wanted.low not in ours and not ports.is_free(wanted.low)
    ]
    proxy = (status or {}).get("proxy") or {}
    port = (plan.proxy.listen or "").rpartition(":")[2]
    fixed = int(port) if port.isdecimal() else 0
    if fixed and not (proxy.get("pid") and proxy["port"] == fixed) and not ports.is_free(fixed):
        taken.append(f"the proxy: port {fixed} is taken, or needs a privilege")
    return _listed("ports", "warning", taken)


def of_folder(path: str) -> Iterator[Finding]:
    def found(level: Level, detail: str) -> Finding:
        return Finding("folder", level, detail)

    nearest = path
    while not os.path.exists(nearest):
        nearest = os.path.dirname(nearest)
    space, kind = os.statvfs(nearest), _file_system(nearest)
    free = space.f_bavail * space.f_frsize
    if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK | os.X_OK):
        yield found("problem", f"this user can't write in {nearest}")
    elif free < _NO_SPACE or (space.f_files and not space.f_favail):
        yield found("problem", f"the disk of {path} is full, so nothing can be committed")
    else:
        made = "is" if nearest == path else "will be made"
        level: Level = "warning" if free < _LOW_SPACE else "ok"
        yield found(level, f"{path} {made} on {kind}, with {free >> 20:,} MiB free")
    if kind in _FLEETING:
        yield found("warning", f"{kind} is memory, so a reboot loses the log: set data_dir")
    elif _REMOTE.fullmatch(kind):
        yield found("warning", f"locks and fsync may not be reliable on {kind}: use a local disk")
    try:
        require_own(path)
    except Refused:
        yield found("warning", "it is another user's, so only that user can run `up` with it")
    if exposure := data_folder.exposure(path):
        yield found("warning", exposure)
    if os.path.isdir(left := os.path.join(path, "log.loading")):
        yield found("warning", f"{left} is of an unfinished import: delete it, unless that runs")


def _file_system(path: str) -> str:
    mounts = {}
    with contextlib.suppress(OSError), open("/proc/self/mounts", "rb") as table:
        for _, point, kind, *_ in map(bytes.split, table):
            point = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), point)
            mounts[os.fsdecode(point)] = os.fsdecode(kind)
    while path not in mounts and path != os.sep:
        path = os.path.dirname(path)
    return mounts.get(path, "an unknown file system")


def of_log(source: Source, progress: Report) -> Finding:
    """Reads every byte, since a restart from the table would not notice old damage."""
    named = NamedRevisions(source.base())
    start, last = source.first_seq() - 1, source.last_seq()
    for entries in source.reader(start).chunks():
        named.take(entries)
        progress(entries[-1].seq - start, last - start)
        if entries[-1].seq >= last:
            break
    named.check(source)
    count, base = last - start, f", after a base snapshot at event {start:,}" if start else ""
    return Finding("log", "ok", f"{counted(count, 'event is', 'events are')} sound{base}")


def of_table(source: Source) -> Iterator[Finding]:
    try:
        survey = table_check.checked_survey(source)
    except TableDamaged as error:
        yield Finding("table", "problem", str(table_check.damage(source, error)))
    except TableLost:
        yield Finding("table", "ok", "it is being rebuilt")
    else:
        if survey.head is not None:
            yield Finding("table", "ok", "the table of instances is sound")
    if overdue := table_check.overdue_scrub(source):
        yield Finding("erasure", "problem", str(overdue))
    elif source.erasing() is not None:
        yield Finding("erasure", "ok", "a scrub is owed, and is not overdue")


def of_server(source: "PostgresSource") -> Iterator[Finding]:
    durability = source.durability()
    if not durability.fsync:
        harm = "a power cut can lose acknowledged commits, or the database"
        yield Finding("server", "warning", f"it runs with fsync=off, so {harm}: turn fsync on")
    if durability.standby:
        yield Finding("server", "warning", "it is a standby, so it may lack the latest commits")
    elif durability.fsync:
        yield Finding("server", "ok", "it is the primary, and runs with fsync on")


def of_supervisor(client: Client, status: dict[str, Any]) -> Iterator[Finding]:
    def found(level: Level, detail: str) -> Finding:
        return Finding("supervisor", level, detail)

    diagnostics = os.path.join(client.data_dir, layout.DIAGNOSTICS)
    owner, guardian = status["owner"], status["guardian"]
    if not owner and not guardian:
        if status["supervisor"] != "down":
            advice = "unless this is a copy, `durafold up` takes its processes over"
            yield found(
                "warning", f"it was not shut down, and has no owner and no guardian: {advice}"
            )
        return
    if not owner or not guardian:
        missing = "guardian" if owner else "owner"
        yield found("warning", f"there is no {missing}: if none comes back, see {diagnostics}")
    if owner:
        try:
            client.ask_once("ping", timeout=_PING_PATIENCE)
        except Error as error:
            advice = "Killing it is safe, and brings a new one"
            yield found("problem", f"the owner, pid {owner['pid']}, is silent ({error}). {advice}")
        else:
            yield found("ok", f"the owner, pid {owner['pid']}, answers")
    if why := (status["proxy"] or {}).get("error"):
        yield Finding("proxy", "problem", why)
    rows = [row for row in status["processes"] if not family.is_job(row["name"])]
    ailing = [
        f"{row['key']} is in state {row['state']}: see `durafold why {row['key']}`"
        for row in rows
        if row["state"] in ("failed", "backoff")
        or (row["state"] == "exited" and row["exit_code"] != 0)
    ]
    yield from _listed("processes", "warning", ailing)


def of_rollout(rollout: Rollout) -> Iterator[Finding]:
    rest = ": `durafold status --json` lists them all"
    yield from _listed("code", "problem", [str(it) for it in rollout.stranded], rest)
    yield from _listed("code", "warning", [str(it) for it in rollout.waiting], rest)
    yield from _listed("code", "ok", list(rollout.overlaps()))


def of_work(vitals: Vitals, hold_ups: list[str]) -> Iterator[Finding]:
    parked, failing = [], []
    for it in vitals.pending:
        what = f"{it.effect} of {it.machine} {it.key}"
        if it.parked:
            parked.append(f"{what} is parked: {it.error}. Fix that, then run `durafold retry`")
        elif it.failures:
            failing.append(f"{what} has failed at attempt {it.failures}: {it.error}")
    stuck = [
        f"{it.lease} of {it.scope} is not released yet: {it.error}"
        for it in vitals.cleanups
        if it.failures
    ]
    more_parked, more_failing = (
        vitals.count("parked") - len(parked),
        vitals.count("failing") - len(failing),
    )
    yield from _listed("effects", "problem", [*hold_ups, *parked], unlisted=more_parked)
    yield from _listed("effects", "warning", failing, unlisted=more_failing)
    yield from _listed("cleanups", "warning", stuck)
    if not (hold_ups or parked or failing or stuck):
        yield Finding("effects", "ok", "no effect or cleanup is parked or failing")


def of_replication(plan: Plan | None, status: dict[str, Any] | None) -> Iterator[Finding]:
    if plan and plan.instances.tools and plan.instances.tools.argv:
        yield _of_litestream(plan.instances.tools.argv[0])
    if troubles := list(replication_troubles(status)):
        yield from (Finding("replication", *it) for it in troubles)
    elif status and status.get("replication"):
        yield Finding("replication", "ok", "no replica is failing or lagging")


def _of_litestream(program: str) -> Finding:
    try:
        found = version.version_of(program)
    except ReplicaError as error:
        return Finding("litestream", "problem", str(error))
    oldest, newest = (".".join(map(str, it)) for it in (version.OLDEST, version.NEWEST_KNOWN))
    known = f"durafold is written for {oldest} to {newest}"
    if found is None:
        return Finding("litestream", "warning", f"{program} names no release, and {known}")
    said = f"{program} is version {'.'.join(map(str, found))}"
    if found[:2] > version.NEWEST_KNOWN[:2]:
        return Finding("litestream", "warning", f"{said}, and {known}")
    return Finding("litestream", "ok", said)

"""`durafold doctor`."""

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

import click

from durafold import CorruptLog, Error, LogMissing, Refused
from durafold.log.host_id import this_host
from durafold.log.location import Address, find, is_url
from durafold.log.reading import open_source
from durafold.supervisor.config import file as files
from durafold.supervisor.config import loading, procfile
from durafold.supervisor.config.plan import Plan, Settings
from durafold.supervisor.containment import status as containment_report
from durafold.supervisor.control.client import Client
from durafold.supervisor.instance import added
from durafold_projections.cli.apps import spare_app_option
from durafold_projections.cli.check import mistakes
from durafold_projections.cli.options import json_option, location_options, resolve_data_dir
from durafold_projections.cli.supervisor import open_client, require_linux
from durafold_projections.doctor import diagnosis
from durafold_projections.doctor.containment import doctor_lines
from durafold_projections.doctor.diagnosis import Finding
from durafold_projections.doctor.hosts import host_findings, host_object, silent_hosts
from durafold_projections.terminal import Progress, painter, plain, to_json, wants_colour
from durafold_projections.top.vitals import Monitor

if TYPE_CHECKING:
    from durafold.log.postgres.source import PostgresSource

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}
_PREFLIGHT_PATIENCE = 10.0


@click.command()
@click.argument("name", required=False)
@spare_app_option
@location_options
@json_option
def doctor(name: str | None, config_file: str | None, data_dir: str | None, as_json: bool) -> int:
    """Examine the system, the config, the log, the supervisor and containment.

    It changes nothing. The exit status is 3 if the log is damaged, 2 if the config is wrong, and 1
    on another problem, such as that the next spawn of any process, or of NAME, would be refused.

    With no supervisor running, it says what `up` would find from this shell. It tests signals from
    its own process, so run it under the supervisor's seccomp profile. A sleeping instance is listed
    only if NAME is its host. Of the table of instances it checks only the checksums: `verify` does
    the rest.
    """
    require_linux()
    visit = _Visit(config_file, data_dir)
    visit.examine(name)
    findings, containment = visit.findings, visit.containment
    status = visit.gravest or int(any(it.level == "problem" for it in findings))
    if as_json:
        print(to_json({"ok": not status, "findings": findings, **visit.hosts, **containment}))
        return status
    paint = painter(wants_colour())
    for it in findings:
        print(f"{paint(it.level.ljust(7), _COLOURS[it.level])}  {it.topic:<11}  {plain(it.detail)}")
    if containment:
        print("", *doctor_lines(containment), sep="\n")
    return status


class _Visit:
    """One examination that fails is a finding, and the others go on."""

    def __init__(self, file: str | None, data_dir: str | None) -> None:
        self.findings: list[Finding] = []
        self.containment: dict[str, Any] = {}
        self.hosts: dict[str, Any] = {}
        self.gravest = 0
        self._file = file
        self._configured = file is not None or os.path.lexists(procfile.chosen(None))
        self._plan: Plan | None = None
        self._status: dict[str, Any] | None = None
        self._client: Client | None = None
        if not self._configured and data_dir is None:
            self._client = Client(files.DEFAULT_DATA_DIR)
        elif not is_url(resolve_data_dir(file, data_dir)):
            self._client = open_client(file, data_dir)
        self._location = self._client.data_dir if self._client else resolve_data_dir(file, data_dir)

    def examine(self, name: str | None) -> None:
        if (client := self._client) is None:
            is_readable = self._examine_log()
            self._examine_server()
            self.hosts = {"hosts": []}
            if is_readable:
                with self._examining("hosts"):
                    self._examine_hosts()
            return
        self._examine_config()
        self.findings += diagnosis.of_system(self._plan)
        with self._examining("folder"):
            self.findings += diagnosis.of_folder(client.data_dir)
        self._examine_log()
        if self._status is not None:
            self.findings += diagnosis.of_supervisor(client, self._status)
        if self._plan is not None:
            self.findings += diagnosis.of_ports(self._plan, self._status)
        self.findings += diagnosis.of_replication(self._plan, self._status)
        if not self.gravest or client.has_survivor():
            with self._examining("containment"):
                self._examine_containment(client, name)

    @contextlib.contextmanager
    def _examining(self, topic: str) -> Iterator[None]:
        try:
            yield
        except (Error, OSError) as error:
            if isinstance(error, Refused) and error.code == "unknown_process":
                raise
            if isinstance(error, CorruptLog):
                self.gravest = 3
            detail = (
                f"{error.filename}: {error.strerror}"
                if isinstance(error, OSError) and error.filename
                else str(error)
            )
            self.findings.append(Finding(topic, "problem", detail))

    def _examine_config(self) -> None:
        if not self._configured:
            self.findings.append(Finding("config", "ok", "there is none here"))
            return
        try:
            checked = loading.load(self._file, self._location)
        except files.ConfigError as error:
            self.findings += (Finding("config", "problem", it) for it in mistakes(error))
            self.gravest = 2
        else:
            self._plan = checked.plan
            with self._examining("instances"):
                checked = added.included(checked)
            self.findings += diagnosis.of_config(checked)

    def _examine_log(self) -> bool:
        """Whether there is one, and it can be read."""
        with self._examining("log"), Progress("reading the log") as progress:
            try:
                source = open_source(self._location)
            except LogMissing:
                self.findings.append(Finding("log", "ok", "there is none yet"))
                return False
            self.findings.append(diagnosis.of_log(source, progress))
            self.findings += diagnosis.of_table(source)
            monitor = Monitor(self._location)
            vitals = monitor.sample(progress)
            self.findings += diagnosis.of_work(vitals, monitor.hold_ups(vitals))
            self.findings += diagnosis.of_rollout(vitals.rollout)
            self._status = vitals.status
            return True
        return False

    def _examine_server(self) -> None:
        """Also before there is a log. If the server is away, the log's finding has said so."""
        address = find(self._location)
        assert isinstance(address, Address)
        with contextlib.suppress(Error):
            from durafold.log.postgres.source import PostgresSource

            with contextlib.closing(PostgresSource(address)) as source:
                self.findings += diagnosis.of_server(source)

    def _examine_hosts(self) -> None:
        with contextlib.closing(cast("PostgresSource", open_source(self._location))) as source:
            silent, address = silent_hosts(source), source.address
        self.findings += host_findings(silent, address, this_host())
        self.hosts = {"hosts": [host_object(it, address) for it in silent or ()]}

    def _examine_containment(self, client: Client, name: str | None) -> None:
        if running := client.has_survivor():
            if client.holder("owner") is None:
                client.await_owner(client.require_survivor)
            report = client.ask_once("preflight", timeout=_PREFLIGHT_PATIENCE, name=name)
        else:
            plan = self._plan or Plan(Settings(), {})
            report = containment_report.from_log(plan, client.data_dir, name)
        self.containment = {"running": running, "kernel": os.uname().release, **report}
        if refused := [row["name"] for row in report["processes"] if row["code"]]:
            others = f" and {len(refused) - 1} more" if len(refused) > 1 else ""
            detail = f"the next spawn of {refused[0]}{others} would be refused"
            self.findings.append(Finding("containment", "problem", detail))

"""Checks a durafold.toml, or a Procfile, and reports all its mistakes at once."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from durafold import replace
from durafold.supervisor import layout
from durafold.supervisor.config import file as config_file
from durafold.supervisor.config import procfile, values
from durafold.supervisor.config.plan import MOST_PROCESSES, Config, Plan, Service, Settings
from durafold.supervisor.config.values import Checker, Key, Mistake, Readers, table
from durafold.supervisor.containment import config as containment_config
from durafold.supervisor.control import config as control_config
from durafold.supervisor.instance import config as instance_config
from durafold.supervisor.job import config as jobs_config
from durafold.supervisor.output import config as output_config
from durafold.supervisor.process import config as config_process
from durafold.supervisor.process import environment_config
from durafold.supervisor.process.specs import Spec
from durafold.supervisor.proxy import config as proxy_config
from durafold.supervisor.proxy import route_config
from durafold.supervisor.release import config as release_config
from durafold.supervisor.schedule import config as schedule_config
from durafold.supervisor.watch import config as watch_config

DEFAULT_HISTORY_LIMIT = 256 << 20

Strictness = Literal["all", "release", "none"]
"""The processes whose broken env file is a mistake in the config. For others it is a warning."""


def _region(value: object) -> str:
    if not isinstance(value, str) or not value.isprintable() or len(value) > 200:
        raise Mistake('give a name of at most 200 characters, in quotes, such as "eu-west"')
    return value


_TOP: Readers = {
    "data_dir": values.path,
    "history_limit": values.history_limit,
    "region": _region,
    **environment_config.KEYS,
    **containment_config.TOP,
    **dict.fromkeys(("control", "process", "proxy", "output", "tier", "jobs", "releases"), table),
    "instance": table,
    "alert": table,
}
_TOP_VALUES = [name for name, reader in _TOP.items() if reader is not table]


class _Reader(Checker):
    def __init__(self, file: str, strict: Strictness) -> None:
        super().__init__(file, _TOP_VALUES)
        self._strict = strict

    def config(self, document: dict[str, Any], data_dir: str | None) -> Config:
        top = self.read((), document, _TOP)
        if len(top.get("process", ())) > MOST_PROCESSES:
            self.note(("process",), config_process.TOO_MANY)
            self.conclude()
        if data_dir is None:
            data_dir = top.get("data_dir", config_file.DEFAULT_DATA_DIR)
            if "://" in data_dir:
                self.note(("data_dir",), "a URL is not supported for a supervisor: give a folder")
            data_dir = config_file.resolve_data_dir(self.file, data_dir)
        control = self.read(("control",), top.get("control", {}), control_config.READERS)
        proxy, purge = proxy_config.read(self, top.get("proxy", {}))
        tiers = containment_config.Tiers(self, top)
        environments = environment_config.Environments(self, top)
        region = top.get("region") or None
        jobs = jobs_config.read(self, top.get("jobs", {}), data_dir, tiers)
        settings = Settings(
            self._control_path(control.get("path"), data_dir),
            control.get("mode", Settings().control_mode),
            top.get("history_limit", DEFAULT_HISTORY_LIMIT),
            replace(jobs, region=region, purge=purge),
            tiers.settings,
            control.get("owner", Settings().control_uid),
            control.get("group", Settings().control_gid),
            control.get("replace_timeout", Settings().replace_timeout),
            bounds=environments.bounds,
            has_alerts=bool(top.get("alert")),
        )

        def complete(key: Key, own: dict[str, Any], spec: Spec) -> Spec:
            spec, tier = environments.complete(key, own, spec), tiers.spec_fields(key, own)
            if self._strict == "all":
                environments.require_env_files(key, spec)
            return replace(spec, region=region, purge=purge, **tier)

        services, outputs = {}, {}
        for name, written in schedule_config.with_defaults(top.get("process", {})).items():
            key = ("process", name)
            if not isinstance(written, dict):
                self.note(key, "give each process its own [process.NAME] table")
                continue
            own = self.read(key, written, config_process.PROCESS)
            service = config_process.read(self, key, written, own)
            services[name] = replace(service, spec=complete(key, own, service.spec))
            if self._strict == "release" and service.policy.role != "service":
                environments.require_env_files(key, services[name].spec)
            outputs[name] = self.read(
                (*key, "output"), own.get("output", {}), output_config.PROCESS
            )
        output = output_config.build(
            self.read(("output",), top.get("output", {}), output_config.TOP),
            outputs,
            config_file.resolve_path(self.file, "."),
            self.note,
        )
        plan = Plan(settings, config_process.relate(self, services), output, proxy=proxy)
        plan = replace(plan, releases=release_config.read(self, top))
        instances = instance_config.read(self, top.get("instance", {}), complete)
        route_config.check(self, services, instances.hosts, top.get("process", {}))
        instances = replace(instances, shared=instance_config.shared(self.file, document))
        apps = {host: Service(it.spec, it.policy) for host, it in instances.hosts.items()}
        warnings = (
            *self._warnings({**apps, **services}, environments),
            *instance_config.warnings(instances, has_proxy=proxy.listen is not None),
        )
        if settings.has_alerts:
            from durafold.supervisor.alert import config as alert_config

            plan = replace(plan, alerts=alert_config.read(self, top["alert"], environments))
            warnings += tuple(alert_config.warnings(plan.alerts))
        return Config(data_dir, replace(plan, instances=instances), warnings)

    def _control_path(self, path: str | None, data_dir: str) -> str:
        if path is None:
            return layout.CONTROL_SOCKET
        path = config_file.resolve_path(self.file, path)
        return path.removeprefix(data_dir + os.sep)

    def _warnings(
        self, services: Mapping[str, Service], environments: environment_config.Environments
    ) -> Iterator[str]:
        named = {name: service.spec for name, service in services.items()}
        yield from environments.warnings(named, procfile.is_procfile(self.file))
        for name, spec in named.items():
            for path in watch_config.missing(spec.cwd, services[name].policy.watch):
                yield f"{name}: {path} does not exist, and is watched for when it does"
            for variable in _unexpanded(spec.argv):
                yield (
                    f"{name}: a command that is a list does not expand ${variable}: "
                    f"write ${{{variable}}}"
                )


def _unexpanded(argv: list[str]) -> list[str]:
    """The variables of ours that are written as for a shell, up to an option such as `sh -c`."""
    direct = itertools.takewhile(lambda it: not re.fullmatch(r"-\w*c", it), argv)
    return sorted(set(re.findall(r"\$(PORT|DURAFOLD_\w+)\b", " ".join(direct))))


def load(file: str | None, data_dir: str | None = None, strict: Strictness = "all") -> Config:
    """`data_dir`, if given, stands in for the config's."""
    file = procfile.chosen(file)
    if procfile.is_procfile(file):
        document = procfile.load(file)
    else:
        document = config_file.parse(file, config_file.read_text(file))
    return check(file, document, data_dir, strict)


def check(file: str, document: dict[str, Any], data_dir: str | None, strict: Strictness) -> Config:
    """The document's paths start at the folder of `file`."""
    reader = _Reader(file, strict)
    config = reader.config(document, data_dir)
    reader.conclude()
    return config

"""Checks a durafold.toml, or a Procfile, and reports all its mistakes at once."""

import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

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
from durafold.supervisor.process import environment, launch, specs
from durafold.supervisor.process.specs import Spec
from durafold.supervisor.proxy import config as proxy_config
from durafold.supervisor.proxy import route_config
from durafold.supervisor.release import config as release_config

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
    **containment_config.TOP,
    **dict.fromkeys(("control", "process", "proxy", "output", "tier", "jobs", "releases"), table),
    "instance": table,
}
_MOST_NAMED = 5
_TOP_VALUES = [name for name, reader in _TOP.items() if reader is not table]


class _EnvFile(NamedTuple):
    variables: dict[str, str]
    digest: str
    mistake: environment.EnvFileError | None = None
    doubts: tuple[str, ...] = ()


def _read_env_file(path: str) -> _EnvFile:
    doubts: list[str] = []
    try:
        environment.read_file(path, doubts=doubts)  # Some mistakes show only once it is expanded.
        found = environment.read_file(path, as_written=True)
    except environment.EnvFileError as error:
        return _EnvFile({}, specs.UNREADABLE, error)
    digest = hashlib.sha256(json.dumps(found, sort_keys=True).encode()).hexdigest()
    return _EnvFile(found, digest, doubts=tuple(doubts[:_MOST_NAMED]))


class _Reader(Checker):
    def __init__(self, file: str, strict: Strictness) -> None:
        super().__init__(file, _TOP_VALUES)
        self._strict = strict
        self._env_files: dict[str, _EnvFile] = {}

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
        region = top.get("region") or None
        jobs = jobs_config.read(self, top.get("jobs", {}), data_dir)
        settings = Settings(
            self._control_path(control.get("path"), data_dir),
            control.get("mode", Settings().control_mode),
            top.get("history_limit", DEFAULT_HISTORY_LIMIT),
            replace(jobs, region=region, purge=purge),
            tiers.settings,
            control.get("owner", Settings().control_uid),
            control.get("group", Settings().control_gid),
            control.get("replace_timeout", Settings().replace_timeout),
        )

        def complete(key: Key, own: dict[str, Any], spec: Spec) -> Spec:
            digest, tier = self._env_file_digest(spec.env_file), tiers.spec_fields(key, own)
            if self._strict == "all":
                self._require_env_file(key, spec)
            return replace(spec, env_file_digest=digest, region=region, purge=purge, **tier)

        services, outputs = {}, {}
        for name, written in top.get("process", {}).items():
            key = ("process", name)
            if not isinstance(written, dict):
                self.note(key, "give each process its own [process.NAME] table")
                continue
            own = self.read(key, written, config_process.PROCESS)
            service = config_process.read(self, key, written, own)
            services[name] = replace(service, spec=complete(key, own, service.spec))
            if self._strict == "release" and service.policy.role != "service":
                self._require_env_file(key, service.spec)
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
        apps = {host: Service(it.spec, it.policy) for host, it in instances.hosts.items()}
        warnings = (
            *self._env_file_warnings({**apps, **services}),
            *self._warnings({**apps, **services}),
            *instance_config.warnings(instances, has_proxy=proxy.listen is not None),
        )
        return Config(data_dir, replace(plan, instances=instances), warnings)

    def _control_path(self, path: str | None, data_dir: str) -> str:
        if path is None:
            return layout.CONTROL_SOCKET
        path = config_file.resolve_path(self.file, path)
        return path.removeprefix(data_dir + os.sep)

    def _warnings(self, services: Mapping[str, Service]) -> Iterator[str]:
        # Many an env file has PORT for the one process of several that does get a port.
        with_port = {it.spec.env_file for it in services.values() if it.spec.ports}
        for name, service in services.items():
            spec = service.spec
            file = self._env_files[spec.env_file].variables if spec.env_file else {}
            for variable in launch.ignored(spec.env, file):
                if variable != "PORT" or variable in spec.env or spec.env_file not in with_port:
                    fix = ": give the process a `port` instead" if variable == "PORT" else ""
                    yield f"{name}: {variable} is ignored, since durafold sets it{fix}"
            for variable, value in spec.env.items():
                own = variable in re.findall(r"\$\{?(\w+)", value)
                if own and not launch.ignored({variable: value}, {}):
                    yield (
                        f"{name}: `env` does not expand ${variable}: "
                        f"write ${{{variable}}} in an env_file, or set it in the command"
                    )
            for variable in _unexpanded(spec.argv):
                yield (
                    f"{name}: a command that is a list does not expand ${variable}: "
                    f"write ${{{variable}}}"
                )

    def _env_file_digest(self, path: str | None) -> str | None:
        if path is None:
            return None
        if path not in self._env_files:
            self._env_files[path] = _read_env_file(path)
        return self._env_files[path].digest

    def _require_env_file(self, key: Key, spec: Spec) -> None:
        if spec.env_file and (mistake := self._env_files[spec.env_file].mistake):
            self.note((*key, "env_file"), mistake)

    def _env_file_warnings(self, services: Mapping[str, Service]) -> Iterator[str]:
        users: dict[str, list[str]] = {}
        for name, service in services.items():
            if service.spec.env_file:
                users.setdefault(service.spec.env_file, []).append(name)
        for path, names in users.items():
            more = len(names) - _MOST_NAMED
            who = ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
            if mistake := self._env_files[path].mistake:
                yield f"{who}: no start or change is possible until this is mended: {mistake}"
            elif not os.path.exists(path) and not procfile.is_procfile(self.file):
                yield f"{who}: the env file {path} does not exist, and counts as empty"
            yield from (f"{path}: {doubt}" for doubt in self._env_files[path].doubts)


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
    reader = _Reader(file, strict)
    config = reader.config(document, data_dir)
    reader.conclude()
    return config

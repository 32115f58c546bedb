"""`cgroup_root`, `[tier.NAME]`, and a process's `tier` and `containment`."""

import os
import re
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from durafold.supervisor.config import values
from durafold.supervisor.config.values import Checker, Key, Mistake, Readers
from durafold.supervisor.spelling import nearest

DEFAULT_TIER = "default"

Limits = dict[str, str]
"""Control files, and what to write to them."""

_CPU_PERIOD = 100_000  # In microseconds. The kernel takes no quota below 1,000.
_MOST_PIDS = 1 << 22


class Containment(Struct, frozen=True):
    """What holds for the whole supervisor."""

    root: str | None = None
    default_limits: Limits = {}
    """For processes that the config does not list, such as those of jobs."""


def _root(value: object) -> str:
    if not os.path.isabs(path := values.path(value)):
        raise Mistake('give the whole path of a group, such as "/sys/fs/cgroup/durafold"')
    return os.path.normpath(path)


def _tier_name(value: object) -> str:
    if not isinstance(value, str):
        raise Mistake("give the name of a [tier.NAME] table, in quotes")
    return value


def _memory(value: object) -> str:
    return str(values.history_limit(value) or "max")


def _swap(value: object) -> str:
    if re.fullmatch(r"0\s*([kmgt]i?)?b?", str(value), re.IGNORECASE):
        return "0"
    try:
        return _memory(value)
    except Mistake as mistake:
        raise Mistake(f"use 0 for none, or {mistake}") from None


def _cpu(value: object) -> str:
    if value == "unlimited":
        return f"max {_CPU_PERIOD}"
    written = re.fullmatch(r"\s*([0-9]{0,9}\.?[0-9]{1,9})\s*(%?)\s*", str(value))
    cores = float(written[1]) / (100 if written[2] else 1) if written else 0
    if not 0.01 <= cores <= 10_000:
        raise Mistake('give a number of cores from 0.01 to 10000, such as 1.5 or "50%"')
    return f"{round(cores * _CPU_PERIOD)} {_CPU_PERIOD}"


def _cpu_weight(value: object) -> str:
    if type(value) is not int or not 1 <= value <= 10_000:
        raise Mistake("give a whole number from 1 to 10000; without it the weight is 100")
    return str(value)


def _pids(value: object) -> str:
    if value == "unlimited":
        return "max"
    if type(value) is not int or not 1 <= value <= _MOST_PIDS:
        raise Mistake(f'give a whole number from 1 to {_MOST_PIDS}, or "unlimited"')
    return str(value)


TOP: Readers = {"cgroup_root": _root}
PROCESS: Readers = {"tier": _tier_name, "containment": values.one_of("best-effort", "strict")}
_TIER = {
    "memory": ("memory.max", _memory),
    "memory_high": ("memory.high", _memory),
    "swap": ("memory.swap.max", _swap),
    "cpu": ("cpu.max", _cpu),
    "cpu_weight": ("cpu.weight", _cpu_weight),
    "pids": ("pids.max", _pids),
}


class Tiers:
    """Made from the top of the config, once that has been read."""

    def __init__(self, checker: Checker, top: Mapping[str, Any]) -> None:
        self._checker = checker
        self._tiers: dict[str, Limits] = {}
        readers = {key: reader for key, (_, reader) in _TIER.items()}
        for name, table in top.get("tier", {}).items():
            if isinstance(table, dict):
                sound = checker.read(("tier", name), table, readers)
                self._tiers[name] = {_TIER[key][0]: value for key, value in sound.items()}
            else:
                checker.note(("tier", name), "give each tier its own [tier.NAME] table")
        self.settings = Containment(top.get("cgroup_root"), self._tiers.get(DEFAULT_TIER, {}))

    def limits(self, key: Key, name: str) -> Limits | None:
        """None for the default tier, if the config does not have it."""
        if name not in self._tiers and name != DEFAULT_TIER:
            near = nearest(name, self._tiers)
            fix = f"did you mean {near!r}?" if near else "add a [tier.NAME] table for it"
            self._checker.note(key, f"there is no tier {name[:64]!r}: {fix}")
        return self._tiers.get(name)

    def spec_fields(self, key: Key, process: Mapping[str, Any]) -> dict[str, Any]:
        """From a table that `PROCESS` has read. Limits are in the spec, so a change restarts it."""
        limits = self.limits((*key, "tier"), process.get("tier", DEFAULT_TIER))
        return {"strict": process.get("containment") == "strict", "limits": limits}

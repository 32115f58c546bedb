"""The settings of an instance that is added at run time. It does without trio.

They are a table as the config would have it, and go through the config's own reader: when the
instance is added, and again at each `up`, so that it follows the tiers and the shared variables.
The table may hold secrets. It is stored as a spec, which the log names by its digest.
"""

import json
import os
from collections.abc import Mapping
from typing import Any

import msgspec

from durafold import LogMissing, Refused, replace
from durafold.os import files
from durafold.reading import read
from durafold.supervisor import layout
from durafold.supervisor.config import file as config_file
from durafold.supervisor.config import loading
from durafold.supervisor.config.plan import Config
from durafold.supervisor.instance.model import instance
from durafold.supervisor.instance.plan import (
    MOST_INSTANCES,
    InstancePlan,
    InstancesPlan,
    Shared,
    canonical,
)
from durafold.supervisor.instance.replicas import address
from durafold.supervisor.instance.rules import membership
from durafold.supervisor.instance.shared import is_marked
from durafold.supervisor.instance.state import Instance, Setup
from durafold.supervisor.process.specs import Spec

MOST_BYTES = 256 << 10
TOO_MANY = f"a supervisor has at most {MOST_INSTANCES:,} instances, those of its config included"

Table = dict[str, Any]


def as_spec(table: Table) -> Spec:
    try:
        size = len(msgspec.msgpack.encode(table))
        text = json.dumps(table, sort_keys=True)
    except (OverflowError, UnicodeError, RecursionError):
        why = "a number of over 64 bits, text that is not Unicode, or too many levels"
        raise Refused("bad_settings", f"the settings have {why}") from None
    if size > MOST_BYTES:
        raise Refused("bad_settings", f"the settings may have at most {MOST_BYTES >> 10} KiB")
    return Spec([text], "")


def check(shared: Shared, tables: Mapping[str, Table], strict: loading.Strictness) -> Config:
    """As if the config had these tables, and no other instance or process."""
    if taken := sorted({*map(canonical, tables)}.intersection(shared.routed)):
        raise routed(taken[0])
    file = os.path.join(shared.folder, config_file.NAME)
    try:
        return loading.check(file, {**shared.document, "instance": tables}, os.getcwd(), strict)
    except config_file.ConfigError as error:
        mistakes = str(error).replace(f"{file}: ", "").replace("the config has", "there are", 1)
        raise Refused("bad_settings", mistakes) from None


def routed(host: str) -> Refused:
    why = f"a process has a `route` for {host}, and an instance takes all requests for its host"
    return Refused("host_routed", why)


def setups_of(states: Mapping[str, Instance]) -> dict[str, Setup]:
    return {host: it.setup for host, it in states.items() if it.setup and it.setup.added}


def plans(
    plan: InstancesPlan, setups: Mapping[str, Setup], data_dir: str
) -> dict[str, InstancePlan]:
    """What those instances come to under a config. Refuses if it can't go with them."""
    return _under(plan, setups, data_dir)[0]


def _under(
    plan: InstancesPlan, setups: Mapping[str, Setup], data_dir: str
) -> tuple[dict[str, InstancePlan], tuple[str, ...]]:
    """With the reader's warnings."""
    if both := sorted(setups.keys() & plan.hosts.keys()):
        raise membership.clash(both[0])
    if len(setups) + len(plan.hosts) > MOST_INSTANCES:
        raise Refused("too_many_instances", f"{TOO_MANY}, and {len(setups):,} were added")
    tables = {host: it for host, setup in setups.items() if (it := _table(setup, data_dir))}
    if plan.shared is None or not tables:
        return {}, ()
    try:
        config = check(plan.shared, tables, "none")
    except Refused as refusal:
        raise Refused(
            refusal.code,
            "this config does not go with the instances that were added. Change it, or first "
            f"change them with `instance add --replace`:\n{refusal}",
        ) from None
    found = config.plan.instances.hosts
    # The data must not be looked for elsewhere because a link or a variable has changed.
    hosts = {host: replace(it, store=setups[host].store) for host, it in found.items()}
    return hosts, config.warnings


def _table(setup: Setup, data_dir: str) -> Table | None:
    """None if its file was lost. The instance then stays as it is."""
    spec = files.read_json(os.path.join(data_dir, layout.SPECS, f"{setup.added}.json"))
    table: Table | None = json.loads(spec["argv"][0]) if spec else None
    return table


def from_log(plan: InstancesPlan, data_dir: str) -> dict[str, InstancePlan]:
    """`plans`, for a command."""
    return plans(plan, _logged(data_dir), data_dir)


def included(config: Config) -> Config:
    """For a command that warns: as if the added instances had tables in it. Refuses as `plans`."""
    own = config.plan.instances
    hosts, warnings = _under(own, _logged(config.data_dir), config.data_dir)
    # They keep the Litestream and the keys that they have, whatever this shell lacks.
    news = (it for it in warnings if it not in (address.NO_LITESTREAM, address.NO_KEYS))
    plan = replace(config.plan, instances=replace(own, hosts=own.hosts | hosts))
    return Config(config.data_dir, plan, tuple(dict.fromkeys((*config.warnings, *news))))


def _logged(data_dir: str) -> dict[str, Setup]:
    if not is_marked(data_dir):
        return {}
    try:
        states = read(data_dir, [instance]).states(instance)
    except LogMissing:
        return {}
    return setups_of(states)

"""What would keep a valid config's processes from starting on this machine. It starts nothing."""

import os
import re
import shutil
from collections.abc import Iterator

from durafold.os.processes import programs
from durafold.supervisor.config.plan import Plan
from durafold.supervisor.guardian import limits
from durafold.supervisor.process import launch
from durafold.supervisor.process.specs import Spec

_PROGRAM_OF_LINE = re.compile(r"exec +([\w/.][\w/.+-]*)(?:\s|\Z)")


def obstacles(plan: Plan) -> Iterator[str]:
    specs = {name: it.spec for name, it in plan.services.items()}
    specs |= {f"instance {host}": it.spec for host, it in plan.instances.hosts.items()}
    for name, spec in specs.items():
        if why := _obstacle(spec):
            yield f"{name}: {why}"


def _obstacle(spec: Spec) -> str | None:
    try:
        orders = launch.Launcher(0, "").orders(spec, launch.Place())
    except launch.Unlaunchable as error:
        return str(error)
    if why := limits.out_of_reach(spec.rlimits):
        return why
    if not os.path.isdir(spec.cwd):
        return f"its folder {spec.cwd} does not exist"
    if (program := _program(orders["argv"])) is None:
        return None
    if os.sep not in program:
        folders = orders["env"].get("PATH", os.defpath).split(os.pathsep)
        path = os.pathsep.join(os.path.join(spec.cwd, folder) for folder in folders)
        return None if shutil.which(program, path=path) else _missing(program, "is not on its PATH")
    file = os.path.normpath(os.path.join(spec.cwd, program))
    if not os.path.exists(file):
        return _missing(file, "does not exist")
    return None if shutil.which(file) else f"{file} is not executable"


def _missing(program: str, how: str) -> str:
    if (name := programs.shown(program)) == program:
        return f"{name} {how}"
    return f"{name} {how}: in a list, each argument is an item, and variables go in `env`"


def _program(argv: list[str]) -> str | None:
    """None where only running a shell would tell."""
    if argv[:2] == launch.SHELL and len(argv) > 2:
        found = _PROGRAM_OF_LINE.match(argv[2])
        return found[1] if found else None
    return None if "${" in argv[0] else argv[0]

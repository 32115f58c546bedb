"""Commands for the survey of a built-in machine, where guesses would be too many or too poor."""

from durafold.core.machine import AnyMachine
from durafold.core.values import Command
from durafold.machines.process import vocabulary as p
from durafold.machines.process.model import process

_POLICIES = (
    p.Policy("never"),
    p.Policy("on-failure", backoff=p.Backoff(attempts=1), ports=p.Ports(1, 2)),
    p.Policy(
        hooks=(p.Hook("drain", "", None),),
        ready=p.Probe("tcp", "", 1.0, 1.0),
        live=p.Probe("tcp", "", 1.0, 1.0),
        memory=1,
        after=("other",),
        has_dependents=True,
    ),
)

EXAMPLES: dict[AnyMachine, list[Command]] = {
    process: [
        *(p.Declare("spec", policy, "realm") for policy in _POLICIES),
        p.Adopt("spec", _POLICIES[0], p.Foreigner(p.Child("realm", 1, 1), None, None, None)),
    ],
}

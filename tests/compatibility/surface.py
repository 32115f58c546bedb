"""The parts of the surface, each with a file in fixtures/surface/."""

from tests.compatibility import literals, names, stored, supervisor, tours
from tests.compatibility.facts import Part


def _any_change(old, new):
    return f"was {old} and is {new}"


PYTHON = Part("python", "The public names.", names.derive, names.change, names.addition)
COMMAND = Part("command", "Verbs, their arguments and their flags.", supervisor.command_facts)
CONFIG = Part("config", "The keys of durafold.toml.", supervisor.config_facts)
REQUESTS = Part("requests", "The control socket's requests.", supervisor.request_facts)
CODES = Part("codes", "Error codes.", literals.codes)
VARIABLES = Part("variables", "Environment variables that are read or set.", literals.variables)
STORED = Part(
    "stored",
    "The fields of each version of each event and state, of each effect, and of stored files.",
    stored.derive,
    superseded=stored.upcast,
    is_data=True,
)
OF_A_LOG = Part(
    "printed-of-a-log",
    "JSON fields, metrics and exit statuses of the verbs that need no supervisor.",
    tours.of_a_log,
    _any_change,
)
OF_A_SUPERVISOR = Part(
    "printed-of-a-supervisor",
    "JSON fields and metrics of a running supervisor, and of boxes.",
    tours.of_a_supervisor,
    _any_change,
)

PARTS = (PYTHON, COMMAND, CONFIG, REQUESTS, CODES, VARIABLES, STORED, OF_A_LOG, OF_A_SUPERVISOR)


def record(parts, folder, manual, announced):
    """At a release. If it breaks a promise unannounced, says so and writes nothing."""
    found = [(part, part.read(folder), part.derive()) for part in parts]
    breaks = [
        f"{it.name}: {how}" for it, old, new in found for how in it.breaks(old, new, announced)
    ]
    for part, old, new in () if breaks else found:
        part.write(old | new if part.is_data else part.promised(new, manual), folder)
    return breaks

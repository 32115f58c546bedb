"""The supervisor's files, relative to the data folder, in which owner and guardian both run."""

from durafold.os import files

CONTROL_SOCKET = "control.sock"
RUN = "run"
CONTROL_POINTER = "run/control-path"
"""Names the control socket, if the running owner has it elsewhere."""
GUARDIAN_SOCKET = "run/guardian.sock"
EPOCH = "run/epoch"
DIAGNOSTICS = "run/diagnostics.txt"
"""The standard error of owner and guardian."""
SURROUNDINGS = "run/surroundings.json"
RESERVE = "run/reserve"
SPECS = "specs"
ALERTS = "specs/alerts.json"
"""The receivers. It is there for as long as the log has an alert."""
CHILDREN = "children"
OUTPUT = "output"

STREAMS = ("stdout", "stderr")
STARTED, FAILED, EXITED = "started.json", "failed.json", "exited.json"
"""The receipts in a child's folder."""


def child_folder(generation_id: str) -> str:
    """Holds a generation's FIFOs and receipts, until the log has recorded its exit."""
    return f"{CHILDREN}/{generation_id}"


def output_folder(name: str, generation: int) -> str:
    return f"{OUTPUT}/{name}/{generation}"


def output_file(folder: str, stream: str) -> str:
    """The suffix is the offset of the file's first byte in its stream."""
    return f"{folder}/{stream}.0"


def read_epoch() -> int:
    epoch = files.read_json(EPOCH)
    return epoch if isinstance(epoch, int) else 0

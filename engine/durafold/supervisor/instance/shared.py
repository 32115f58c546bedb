"""What the last `up` said of any instance, kept for those that are added at run time.

An owner that was brought back has no config. This may hold secrets, so it is a private file.
"""

import contextlib
import os
import shutil

import msgspec

from durafold import replace
from durafold.os import files
from durafold.supervisor import layout
from durafold.supervisor.instance.plan import InstancesPlan
from durafold.supervisor.instance.replicas import address
from durafold.supervisor.process.specs import Spec

_FILE = f"{layout.SPECS}/instances"
_MARK = f"{layout.SPECS}/instances-added"


def find_tools() -> Spec:
    """The path of Litestream and the keys for S3, as this process has them."""
    program = shutil.which("litestream")
    return Spec([os.path.abspath(program)] if program else [], "", address.keys_in(os.environ))


def keep(plan: InstancesPlan) -> None:
    if (kept := replace(plan, hosts={})) != load():
        files.write_file(_FILE, msgspec.json.encode(kept), durable=True)


def load() -> InstancesPlan:
    with contextlib.suppress(msgspec.ValidationError):
        return msgspec.convert(files.read_json(_FILE), InstancesPlan)
    return InstancesPlan()


def drop() -> None:
    with contextlib.suppress(OSError):
        os.unlink(_FILE)


def with_added(plan: InstancesPlan, data_dir: str) -> InstancesPlan:
    """For `up`, before it changes anything. Refuses a config that clashes with what was added."""
    if not is_marked(data_dir):
        return plan
    from durafold.supervisor.instance import added  # It imports the config's readers.

    if any(it.store for it in added.from_log(plan, data_dir).values()):
        return replace(plan, tools=find_tools())
    return plan


def mark() -> None:
    """Before the first instance is added. Without the mark, `up` need not read the log for any."""
    if not is_marked("."):
        files.write_file(_MARK, b"", durable=True)


def is_marked(data_dir: str) -> bool:
    return os.path.exists(os.path.join(data_dir, _MARK))

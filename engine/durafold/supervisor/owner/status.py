"""What `status` says about the owner's runtime, its last replacement and who began it."""

import os

from durafold.os import files
from durafold.supervisor.control.protocol import Status
from durafold.supervisor.owner.model import Owner
from durafold.supervisor.owner.runtimes import copies


def describe(data_dir: str, state: Owner) -> Status:
    runtime = transition = None
    if state.authority and (digest := state.authority.runtime):
        path = os.path.realpath(os.path.join(data_dir, copies.folder(digest)))
        version = files.read_json(f"{path}/{copies.VERSION}")
        runtime = {"digest": digest, "path": path, "version": version}
    if it := state.transition:
        transition = {"disruptive": it.mode != "atomic", "mode": it.mode, "reason": it.reason}
    return {"runtime": runtime, "owner_transition": transition, "begun_by": state.begun_by}

"""The config that means what a Procfile means to `up`."""

import os

from durafold.supervisor.config import procfile
from durafold_projections.init.draft import Draft, Note


def convert(file: str, folder: str) -> Draft:
    """`folder` is the config's."""
    draft = Draft([file], processes=procfile.load(file)["process"])
    home = os.path.dirname(os.path.abspath(file))
    cwd = os.path.relpath(os.path.realpath(home), os.path.realpath(folder))
    has_env_file = os.path.isfile(os.path.join(home, procfile.ENV_FILE))
    for name, table in draft.processes.items():
        if table.pop("env_file", None) and has_env_file:
            table["env_file"] = os.path.normpath(os.path.join(cwd, procfile.ENV_FILE))
        if cwd != ".":
            table["cwd"] = cwd
        if isinstance(port := table.get("port"), int):
            text = f"a later change of it. {port} is now this process's `port`"
            draft.notes.append(Note("PORT", text, name))
    if os.path.isfile(os.path.join(home, ".foreman")):
        text = "its options. A formation is `replicas`, and its port and env are keys too"
        draft.notes.append(Note(".foreman", text))
    return draft

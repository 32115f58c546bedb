import re
import shlex
import subprocess
import urllib.request
from pathlib import Path

import pytest

from tests.end_to_end.project import COMMAND, PATIENCE, Project, kill_all_in

PAGE = (Path(__file__).parents[2] / "docs" / "deploying.md").read_text()


@pytest.mark.thorough
def test_the_first_example_deploys_twice_and_rolls_back(tmp_path):
    config, script = (re.search(f"```{it}\n(.*?)```", PAGE, re.S)[1] for it in ("toml", "sh"))
    project = Project(tmp_path)
    project.config.write_text(config.replace(":8182", ":0"))
    script = f'durafold() {{ {shlex.join(COMMAND)} "$@"; }}\n{script}'
    try:
        subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True, timeout=3 * PATIENCE)
        port = project.client.status()["proxy"]["port"]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{port}", timeout=PATIENCE) as answer:
            assert answer.read() == b"one\n"
    finally:
        kill_all_in(tmp_path)

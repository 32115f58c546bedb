"""The code of the last release, from the repository's history, for real processes to run."""

import io
import os
import shutil
import subprocess
import sys
import tarfile

import pytest

from tests.support.programs import REPOSITORY

COMMIT = "8ae82e7"


class Release:
    def __init__(self, folder):
        archive = ["git", "-C", REPOSITORY, "archive", COMMIT, "engine", "projections"]
        done = shutil.which("git") and subprocess.run(archive, capture_output=True)
        if not done or done.returncode:
            pytest.skip("the last release is not in the history of this copy")
        with tarfile.open(fileobj=io.BytesIO(done.stdout)) as files:
            files.extraction_filter = getattr(tarfile, "data_filter", None)
            files.extractall(folder)
        first = f"import sys; sys.path[:0] = {[f'{folder}/engine', f'{folder}/projections']}\n"
        self.python = lambda code: [sys.executable, "-P", "-c", first + code]
        """The command line that runs that code with the release."""
        self.command = self.python("from durafold_projections.cli.main import main; main()")


@pytest.fixture(scope="session")
def last_release(tmp_path_factory):
    return Release(os.fspath(tmp_path_factory.mktemp("release")))

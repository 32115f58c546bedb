"""A virtual environment with durafold in it, to be edited or deleted under a running supervisor."""

import functools
import os
import shutil
import sysconfig
import tempfile
import venv
from pathlib import Path

import durafold
import durafold_projections
from durafold.supervisor.owner.runtimes import copying
from durafold.supervisor.owner.runtimes import files as runtime_files
from tests.end_to_end.project import COMMAND

_SITE = Path(sysconfig.get_path("purelib"))


@functools.cache
def _compile_once():
    with (
        tempfile.TemporaryDirectory() as scratch,
        copying.installed(scratch, runtime_files.survey()),
    ):
        pass


def _link(source, target):
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


class Installation:
    def __init__(self, folder, standalone=False):
        """Unless it is `standalone`, it borrows the dependencies of the tests' own environment."""
        _compile_once()
        self.folder = folder
        venv.create(folder, symlinks=True)
        self.python = str(folder / "bin" / "python")
        self.command = [self.python, *COMMAND[1:]]
        [self.site] = folder.glob("lib/*/site-packages")
        for package in (durafold, durafold_projections):
            shutil.copytree(package.__path__[0], self.site / package.__name__, copy_function=_link)
        if not standalone:
            (self.site / "borrowed.pth").write_text(f"{_SITE}\n")
            return
        tops = {file.name.partition("/")[0] for file in runtime_files.survey().files}
        for name in tops - {"durafold", "durafold_projections"} | {"click", "rich"}:
            if (_SITE / name).is_dir():
                shutil.copytree(_SITE / name, self.site / name, copy_function=_link)
            else:
                _link(_SITE / name, self.site / name)

    def edit(self, code="# Another version.", file="supervisor/__init__.py"):
        """Appends to a module. The usual one is imported by every owner, and by the command."""
        path = self.site / "durafold" / file
        text = path.read_text()
        path.unlink()  # It is a link to the real one.
        path.write_text(f"{text}\n{code}\n")
        return self

    def use(self, monkeypatch):
        """From now on, `Project.apply` is this installation's."""
        monkeypatch.setattr(runtime_files, "_PACKAGE", str(self.site / "durafold"))

    def remove(self):
        shutil.rmtree(self.folder)

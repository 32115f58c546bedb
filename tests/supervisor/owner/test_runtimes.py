import ast
import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

import durafold
from durafold import StorageError
from durafold.supervisor.owner.runtimes import copies, copying
from durafold.supervisor.owner.runtimes import files as runtime_files
from durafold.supervisor.owner.runtimes.files import File, Survey

SMALL = Survey("a" * 24, [File("pkg/data.txt", __file__, "1", b"content")])


def test_everything_that_the_engine_imports_is_copied_unless_the_supervisor_never_runs_it():
    package, imported = Path(durafold.__file__).parent, set()
    for file in package.rglob("*.py"):
        if not {"testing", "postgres"} & {*file.relative_to(package).parts}:
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.Import):
                    imported |= {it.name.partition(".")[0] for it in node.names}
                elif isinstance(node, ast.ImportFrom):
                    imported.add(node.module.partition(".")[0])
    copied = {it.name.partition("/")[0].removesuffix(".py") for it in runtime_files.survey().files}
    only_after_the_program = {"pydantic", "opentelemetry"}  # The supervisor imports neither.
    assert imported - sys.stdlib_module_names - only_after_the_program <= copied


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Only what a test puts here is a dependency."""
    monkeypatch.setattr(runtime_files, "DISTRIBUTIONS", ("first",))
    monkeypatch.syspath_prepend(tmp_path)

    def install(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        sys.path_importer_cache.pop(str(tmp_path), None)
        survey = runtime_files.survey()
        return survey.digest, {it.name for it in survey.files if not it.name.startswith("durafold")}

    return install


def test_requirements_are_followed_and_extras_and_scripts_are_not(site):
    requirements = "Requires-Dist: Se.cond>=1\nRequires-Dist: pytest; extra == 'dev'\n"
    record = "first.py,sha256=a,1\n../../bin/first,sha256=b,1\n"
    files = {
        "first-1.dist-info/METADATA": requirements + "Requires-Dist: absent; os_name == 'nt'\n",
        "first-1.dist-info/RECORD": record,
        "se_cond-1.egg-info/top_level.txt": "two\n",
        "se_cond-1.egg-info/requires.txt": "[dev]\npytest\n",
        "two/__init__.py": "",
    }
    digest, names = site(files)
    assert names == {"first.py", "two/__init__.py"}
    assert site({"first-1.dist-info/RECORD": record.replace("=b", "=c")})[0] == digest
    assert site({"first-1.dist-info/RECORD": record.replace("=a", "=c")})[0] != digest


def test_an_editable_dependency_is_known_by_its_content(site):
    digest, names = site({"first-1.dist-info/RECORD": "first.pth,sha256=a,1\n", "first.py": ""})
    assert names == {"first.py"} and site({"first.py": "edited = True"})[0] != digest


def test_a_copy_is_pruned_only_once_nobody_holds_it(tmp_path):
    copy = tmp_path / copies.folder(SMALL.digest)
    with copying.installed(str(tmp_path), SMALL):
        copies.prune(str(copy))
        assert (copy / "pkg/data.txt").read_bytes() == b"content"
    copies.prune(str(copy))
    assert os.listdir(copy.parent) == []


def test_a_copy_from_before_a_reboot_is_made_anew(tmp_path):
    copy = tmp_path / copies.folder(SMALL.digest)
    with copying.installed(str(tmp_path), SMALL):
        (copy / "pkg/data.txt").write_bytes(bytes(7))
        (copy / copies.STAMP).write_text('"an earlier boot"')
    with copying.installed(str(tmp_path), SMALL):
        assert (copy / "pkg/data.txt").read_bytes() == b"content"


def fail_with(number):
    def fail(*arguments, **options):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_copy_on_another_file_system_works_too(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", fail_with(errno.EXDEV))
    survey = runtime_files.survey()
    with copying.installed(str(tmp_path), survey):
        argv = copies.argv("httptools._version", survey.digest)
        subprocess.run(argv, cwd=tmp_path, check=True)


def test_a_copy_that_does_not_fit_is_reported_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "utime", fail_with(errno.ENOSPC))
    with (
        pytest.raises(StorageError, match=r"can't be copied to .*No space left"),
        copying.installed(str(tmp_path), SMALL),
    ):
        pass
    assert os.listdir(tmp_path / copies.FOLDER) == []

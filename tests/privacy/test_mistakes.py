"""A mistake on the line of a secret is reported without the secret."""

import pytest

from durafold.supervisor.config import loading
from tests.privacy.looking import said

WEB = '[process.web]\ncommand = "true"\n'
INSTANCE = '[instance."a.test"]\ncommand = "true"\n'

CONFIGS = [
    WEB + 'env = { KEY = "SECRET }',
    WEB + "env = { KEY = SECRET }",
    WEB + 'env = { KEY = "SECRET\\q" }',
    WEB + 'env = { KEY = "SECRET\\u0000" }',
    WEB + 'env = { KEY = "a", KEY = "SECRET" }',
    WEB + 'env = { KEY: "SECRET" }',
    WEB + 'env = { "KEY=SECRET" = "" }',
    WEB + 'env = { KEY = ["SECRET"] }',
    WEB + 'env.DB.PASSWORD = "SECRET"',
    WEB + 'env = ["KEY=SECRET"]',
    WEB + 'env = "KEY=SECRET"',
    WEB + 'environment = "KEY=SECRET"',
    WEB + 'KEY = "SECRET"',
    WEB + 'env_file = { KEY = "SECRET" }',
    WEB + 'ready = "http://a.test/?key=SECRET"',
    WEB + 'ready.http = "a.test/?key=SECRET"',
    WEB + 'ready.http = "http://u:SECRET"',
    WEB + 'ready.tcp = "redis://:SECRET@a.test"',
    WEB + 'ready.url = "http://a.test/?key=SECRET"',
    WEB + 'live.command = ["ask", "SECRET", 1.5]',
    WEB + 'stop = "ask SECRET"',
    WEB + 'stop.drain = { run = "ask SECRET" }',
    '[process]\nweb = "app SECRET"',
    '[process.web]\ncommand = "app\xa0SECRET"',
    '[process.web]\ncommand = ["", "SECRET"]',
    'output.url = "a.test/SECRET"',
    'output.sink = "https://a.test/SECRET"',
    'output.token = "Bearer SECRET"',
    'output = "https://a.test/SECRET"',
    'control.token = "SECRET"',
    'data_dir = "postgresql://u:SECRET@127.0.0.1:1/db"',
    'data_dir = "postgresql:/u:SECRET@127.0.0.1:1/db"',
    INSTANCE + 'replica = "s3://id:SECRET@bucket/a"',
    INSTANCE + 'replica = "s3://id:a/SECRET@bucket/a"',
    INSTANCE + 'replica = "s3//id:SECRET@bucket/a"',
    INSTANCE + 'replica = "id:SECRET@bucket/a"',
    INSTANCE + 'replica = "s3://bucket/a?key=SECRET"',
    INSTANCE + 'replica = "s3://bucket/a?endpoint=http://id:SECRET@127.0.0.1:1"',
    INSTANCE + 'replica = "sftp://u:SECRET@a.test/a"',
    INSTANCE + 'replica = { secret = "SECRET" }',
]
ENV_FILES = ['KEY="SECRET', "KEY: SECRET", "KEY SECRET", "KEY='a' SECRET", "KEY=SECRET\0"]
PROCFILES = ["app SECRET", "web: a\nweb: SECRET", "https://a.test/SECRET", "KEY=SECRET"]
CASES = [
    *({"durafold.toml": it} for it in CONFIGS),
    *({"Procfile": "web: true", ".env": it} for it in ENV_FILES),
    *({"Procfile": it} for it in PROCFILES),
    {"Procfile": "web: true", ".env": "PORT=SECRET"},
]


@pytest.mark.parametrize("files", CASES, ids=lambda it: [*it.values()][-1].rpartition("\n")[2])
def test_a_mistake_is_reported_without_the_secret_beside_it(files, project, canaries, monkeypatch):
    monkeypatch.chdir(project.folder)
    for name, text in files.items():
        (project.folder / name).write_text(text.replace("SECRET", canaries["secret"]), "utf-8")
    for verb in (["check", "--json"], ["up", "-d"], ["env", "web"], ["systemd"]):
        assert not canaries.found(said(*verb, status=2))
    if "data_dir" in str(files):
        assert not canaries.found(said("status", status=2))
    assert {it.name for it in project.folder.iterdir()} == files.keys()


@pytest.mark.parametrize("text", ENV_FILES)
def test_a_broken_env_file_is_reported_without_its_secret(text, project, canaries, monkeypatch):
    monkeypatch.chdir(project.folder)
    project.config.write_text(WEB + 'env_file = ".env"')
    (project.folder / ".env").write_text(text.replace("SECRET", canaries["secret"]))
    [warning] = loading.load(str(project.config), strict="none").warnings
    for words in warning, said("check", "--json", status=2), said("env", "web", status=2):
        assert "line 1" in words and not canaries.found(words)


def test_a_command_line_in_the_place_of_a_program_is_cut_short(project, canaries, monkeypatch):
    monkeypatch.chdir(project.folder)
    (project.folder / "my bin").mkdir()
    secret = canaries["secret"]
    project.configure(
        a={"command": [f"app --key {secret}"]},
        b={"command": [f"KEY={secret}", "app"]},
        c={"command": [f"my bin/app https://a.test/{secret}/x"]},
        d={"command": ["my bin/app"]},
    )
    advice = ": in a list, each argument is an item, and variables go in `env`"
    assert said("check").splitlines()[:4] == [
        f"warning: a: app ... is not on its PATH{advice}",
        f"warning: b: KEY=... is not on its PATH{advice}",
        f"warning: c: {project.folder}/my bin/app ... does not exist{advice}",
        f"warning: d: {project.folder}/my bin/app does not exist",
    ]

import pytest

from durafold.supervisor.config import loading
from durafold.supervisor.config.file import ConfigError
from tests.end_to_end.project import Project, kill_all_in
from tests.supervisor.instance.seaweed import KEYS

TABLE = '[instance."notes.example.com"]\ncommand = "python3 notes.py"\n'


def load(tmp_path, text):
    (tmp_path / "durafold.toml").write_text(text)
    return loading.load(str(tmp_path / "durafold.toml"))


def test_an_instance_has_defaults_and_its_paths_start_at_the_config(tmp_path):
    text = TABLE.replace("notes.example.com", "Notes.Example.com.")
    (host, plain), *_ = load(tmp_path, text).plan.instances.hosts.items()
    assert (host, plain.idle_timeout, plain.store) == ("notes.example.com", 300, None)
    assert (plain.staging, plain.spec.strict, plain.policy.ready.kind) == ("promote", False, "tcp")
    text += 'idle_timeout = "unlimited"\nreplica = "r"\nstaging = "keep"\ncontainment = "strict"'
    full = load(tmp_path, text + '\nready = { timeout = "3s" }').plan.instances.hosts[host]
    assert (full.idle_timeout, full.store, full.staging) == (None, str(tmp_path / "r"), "keep")
    assert (full.spec.strict, full.policy.ready.patience) == (True, 3)


def test_the_environment_fills_in_what_an_s3_url_leaves_out(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9/")
    plan = load(tmp_path, TABLE + 'replica = "s3://bucket/a/b/"').plan.instances
    store = "s3://bucket/a/b?region=eu-west-1&endpoint=http://127.0.0.1:9"
    assert plan.hosts["notes.example.com"].store == store


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[instance.notes.example.com]\ncommand = "x"', "put a host with dots in quotes"),
        ('[instance]\ncommand = "x"', "its own [instance."),
        *((f'[instance."{it}"]\ncommand = "x"', "give a host name") for it in ("a:80", "../a")),
        *((f'[instance."{it}"]\ncommand = "x"', "give a host name") for it in ("*.a", "_receipts")),
        (f'[instance."{"a." * 101}a"]\ncommand = "x"', "at most 200"),
        ('[instance.moves]\ncommand = "x"', "keeps this name"),
        ('[instance.a]\ncommand = "x"\n[instance.A]\ncommand = "x"', "another table already"),
        ("[instance.a]", "this key is missing"),
        (TABLE + 'idle_timeout = "0s"', "give it some time"),
        (TABLE + 'staging = "promot"', 'did you mean "promote"'),
        (TABLE + 'tier = "large"', "there is no tier"),
        (TABLE + "replicas = 2", 'did you mean "replica"'),
        (TABLE + 'replica = "gs://bucket"', "give a folder, or s3://"),
        (TABLE + 'replica = "s3:/bucket"', "write it as s3://"),
        (TABLE + 'replica = "s3://id:hush@bucket/a"', "keep keys out of the URL"),
        (TABLE + 'replica = "s3://bucket/a?secret=hush"', "only `endpoint` and `region`"),
        (TABLE + 'replica = "s3://bucket?endpoint=http://id:hush@host"', "give the endpoint as"),
        (TABLE + 'replica = "s3://bucket/a/../b"', "make the prefix of"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is_quoted(tmp_path, text, words):
    with pytest.raises(ConfigError) as raised:
        load(tmp_path, text)
    assert words in str(raised.value) and "hush" not in str(raised.value)


def test_up_warns_of_what_is_missing(tmp_path, monkeypatch):
    for name in KEYS:
        monkeypatch.delenv(name)
    warnings = " ".join(load(tmp_path, TABLE + 'replica = "s3://bucket"').warnings)
    assert "[proxy] listen" in warnings and "LITESTREAM_ACCESS_KEY_ID" in warnings


def test_with_a_replica_and_no_litestream_it_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    project = Project(tmp_path)
    project.config.write_text(TABLE + 'replica = "replicas"')
    try:
        assert "conda-forge litestream" in project.up().stderr
        woken = project.run("instance", "wake", "notes.example.com", status=1)
        assert "conda-forge litestream" in woken.stderr
        assert "Did you mean" in str(project.refusal("instance.park", host="note.example.com"))
    finally:
        kill_all_in(tmp_path)

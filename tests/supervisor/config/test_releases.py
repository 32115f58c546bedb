import pytest

from durafold.supervisor.config import loading
from durafold.supervisor.config.file import ConfigError
from durafold.supervisor.process import specs
from durafold.supervisor.process.state import ANY_PORT
from durafold.supervisor.release import plans
from durafold.supervisor.release.vocabulary import Release, Releases, Rules


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(top="", **processes):
        tables = (f'[process.{name}]\ncommand = "x"\n{keys}\n' for name, keys in processes.items())
        (tmp_path / "durafold.toml").write_text(top + "\n" + "".join(tables))
        return loading.load(None).plan

    return load


PROXIED, COMPANION, SINGLETON = (
    f'policy = "{it}"\n' for it in ("proxied", "companion", "singleton")
)


def test_a_proxied_process_gets_a_port_and_a_probe_by_default(load):
    policy = load(web=PROXIED).services["web"].policy
    assert (policy.ports, policy.ready.kind) == (ANY_PORT, "tcp")


def test_a_relative_cwd_starts_at_the_release_and_an_env_file_at_the_config(load, tmp_path):
    plan = load(a=COMPANION + 'cwd = "./app/"\nenv_file = ".env"', b=COMPANION + 'cwd = "/srv"')
    a, b = (specs.load(it.spec) for it in plans.members(plan, "v1", "/v1"))
    assert (a.cwd, a.env_file, a.release) == ("/v1/app", str(tmp_path / ".env"), "v1")
    assert b.cwd == "/srv"


def test_the_rest_of_a_release_comes_after_its_own_services(load):
    plan = load(cache="", broker="per_release = true", web=PROXIED + 'after = ["cache"]')
    broker, web = plans.members(plan, "v1", "/v1")
    assert web.policy.after == ("broker:v1", "cache") and broker.policy.has_dependents


def test_the_rules_come_from_two_tables(load):
    plan = load('[releases]\nkeep = 3\nkeep_for = "unlimited"\n[proxy]\ndrain_timeout = "5s"')
    assert plans.rules(plan) == Rules(5, 3, None)
    assert plans.rules(load()) == Rules()


@pytest.mark.parametrize(
    ("path", "revision", "taken", "id"),
    [
        ("/r/20250301", None, [], "20250301"),
        ("/r/my app (2)", None, [], "my-app-2"),
        ("/r/é", None, [], "release"),
        ("/r/initial", None, [], "initial-2"),
        ("/r/app", None, ["app-9"], "app-10"),
        ("/r/app", "f" * 40, [], "f" * 12),
        ("/r/app", "tags/v1.2", ["tags-v1.2"], "tags-v1.2-2"),
    ],
)
def test_an_id_is_made_from_the_revision_or_the_folder(load, path, revision, taken, id):
    state = Releases(tuple(Release(it, "/else", None, (), "stopped", "", 0) for it in taken))
    assert plans.choose_id(state, load(), path, revision) == id


@pytest.mark.parametrize(
    ("top", "processes", "said"),
    [
        ("", {"a": PROXIED, "b": PROXIED}, "process.b.route: a takes all other"),
        ("", {"a": PROXIED + "port = 80"}, "The public port goes in [proxy] listen"),
        ("", {"a": "per_release = true\nport = 80"}, "two releases run at once"),
        ("", {"a": PROXIED + "task = true"}, "a proxied process is no task"),
        ("", {"a": SINGLETON + "replicas = 2"}, "a singleton has no replicas"),
        ("", {"a": COMPANION + "per_release = true"}, "only a service needs this key"),
        ("", {"a": "drain_at_switch = true"}, 'this is for policy = "companion"'),
        ("", {"a": 'after = "b"', "b": COMPANION}, "a service outlives releases"),
        ("", {"a": 'per_release = true\nafter = "b"', "b": COMPANION}, "it starts first"),
        ("", {"a": PROXIED + 'after = "b"', "b": SINGLETON}, "only after the switch"),
        ("[releases]\nkeep = 0", {}, "releases.keep: give a whole number from 1 to 1000"),
        ("[releases]\nkeep_fro = 1", {}, 'did you mean "keep_for"?'),
    ],
)
def test_a_mistake_about_releases_is_named_once(load, top, processes, said):
    with pytest.raises(ConfigError) as raised:
        load(top, **processes)
    assert said in str(raised.value) and "\n" not in str(raised.value)

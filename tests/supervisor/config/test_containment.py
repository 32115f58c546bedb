import pytest

from durafold.supervisor.config import loading
from durafold.supervisor.config.file import ConfigError
from durafold.supervisor.containment.config import Containment


def load(tmp_path, text):
    (tmp_path / "durafold.toml").write_text(text)
    return loading.load(str(tmp_path / "durafold.toml")).plan


def test_a_process_gets_the_limits_of_its_named_tier_or_else_of_the_default_one(tmp_path):
    plan = load(
        tmp_path,
        """
        cgroup_root = "/sys/fs/cgroup/apps/"
        tier.default = { memory = "64MiB", cpu = "50%" }
        tier.free = {}
        [tier.large]
        memory = "1GiB"
        memory_high = "unlimited"
        swap = 0
        cpu = 1.5
        cpu_weight = 200
        pids = 512
        [process]
        usual = { command = "x" }
        large = { command = "x", tier = "large", containment = "strict" }
        free = { command = "x", tier = "free", containment = "best-effort" }
        """,
    )
    default = {"memory.max": "67108864", "cpu.max": "50000 100000"}
    large = {
        "memory.max": "1073741824",
        "memory.high": "max",
        "memory.swap.max": "0",
        "cpu.max": "150000 100000",
        "cpu.weight": "200",
        "pids.max": "512",
    }
    assert plan.settings.containment == Containment("/sys/fs/cgroup/apps", default)
    assert {name: (it.spec.strict, it.spec.limits) for name, it in plan.services.items()} == {
        "usual": (False, default),
        "large": (True, large),
        "free": (False, {}),
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('cgroup_root = "apps"', "cgroup_root: give the whole path"),
        ("tier.large = 1", "tier.large: give each tier its own"),
        ("tier.a.memory = 512", "tier.a.memory: give a size"),
        ('tier.a.memroy = "1GiB"', 'did you mean "memory"'),
        ("tier.a.swap = false", "tier.a.swap: use 0 for none"),
        ("tier.a.cpu = 0", "tier.a.cpu: give a number of cores"),
        ("tier.a.cpu = nan", "tier.a.cpu: give a number of cores"),
        ("tier.a.cpu_weight = true", "tier.a.cpu_weight: give a whole number"),
        ("tier.a.pids = 0", "tier.a.pids: give a whole number"),
        ('tier.large = {}\nprocess.a = {command = "x", tier = "larg"}', "did you mean 'large'"),
        ('process.a = {command = "x", tier = ["a"]}', "process.a.tier: give the name"),
        ('process.a = {command = "x", containment = "stric"}', 'did you mean "strict"'),
    ],
)
def test_a_mistake_about_containment_names_the_key_and_the_fix(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, text)

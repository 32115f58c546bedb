import os

import pytest

from durafold.supervisor.process.environment import (
    INSTANCE_KEY,
    SECRETS,
    EnvFileError,
    Owned,
    Table,
    build,
    read_file,
)

NOTHING = Owned()
FORGED = dict.fromkeys(NOTHING.variables(), "forged")


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / ".env"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return save


@pytest.fixture
def layer(saved):
    def stack(inherited, config, file, owned):
        path = saved("".join(f"{name}={value}\n" for name, value in file.items()))
        return build(inherited, Table(), Table(config, [path]), owned)

    return stack


def test_each_layer_wins_over_those_below_it(layer):
    result = layer(
        {"A": "owner", "B": "owner", "C": "owner", "DURAFOLD_REGION": "owner"},
        {"B": "config", "C": "config", "DURAFOLD_REGION": "config"},
        {"C": "file", "DURAFOLD_REGION": "file"},
        Owned(region="eu-west"),
    )
    assert result.variables == {
        "A": "owner",
        "B": "config",
        "C": "file",
        "DURAFOLD_REGION": "eu-west",
    }


def test_secrets_are_stripped_from_the_inherited_layer_only(layer):
    inherited = dict.fromkeys([*SECRETS, "HOME"], "owner")
    assert layer(inherited, {}, {}, NOTHING).variables == {"HOME": "owner"}
    token = "DURAFOLD_OUTPUT_TOKEN"
    given = layer(inherited, {"BOAT_API_KEY": "config"}, {token: "file"}, NOTHING)
    assert given.variables == {"HOME": "owner", "BOAT_API_KEY": "config", token: "file"}


def test_owned_variables_are_set_when_durafold_has_a_value(layer):
    owned = Owned("a.example", "eu", "/s/app.sock", "/d/app.db", "r7", 0, 8000, "/ctl", True)
    owned = owned._replace(process="web", release_path="/r/7", revision="abc")
    assert layer(FORGED, FORGED, FORGED, owned).variables == {
        "DURAFOLD_HOST": "a.example",
        "DURAFOLD_REGION": "eu",
        "DURAFOLD_SOCKET": "/s/app.sock",
        "DURAFOLD_DB": "/d/app.db",
        "DURAFOLD_PROCESS": "web",
        "DURAFOLD_RELEASE": "r7",
        "DURAFOLD_RELEASE_PATH": "/r/7",
        "DURAFOLD_REVISION": "abc",
        "DURAFOLD_REPLICA": "0",
        "DURAFOLD_PORT": "8000",
        "PORT": "8000",
        "DURAFOLD_CONTROL_SOCKET": "/s/app.sock.control",
        "DURAFOLD_PURGE": "header",
    }


@pytest.mark.parametrize("place", range(3))
def test_owned_variables_are_removed_from_any_layer_when_durafold_has_no_value(place, layer):
    layers = [FORGED if index == place else {} for index in range(3)]
    result = layer(*layers, Owned(region=""))
    assert result.variables == {}
    assert result.ignored == (sorted(FORGED) if place else [])


def test_a_process_that_is_no_instance_gets_the_supervisors_control_socket(layer):
    result = layer({}, {}, {}, Owned(control_socket="/data/control.sock"))
    assert result.variables == {"DURAFOLD_CONTROL_SOCKET": "/data/control.sock"}


def test_shadowed_names_are_those_in_both_the_config_and_the_env_file_sorted(layer):
    config = {"Z": "1", "A": "same", "EMPTIED": "1", "CONFIG": "1"}
    file = {"Z": "2", "A": "same", "EMPTIED": "", "INHERITED": "2"}
    result = layer({"INHERITED": "0"}, config, file, NOTHING)
    assert result.shadowed == ["A", "EMPTIED", "Z"]
    assert result.variables["EMPTIED"] == ""


def test_an_instance_key_in_the_env_file_wins_and_is_reported(layer):
    result = layer({}, {INSTANCE_KEY: "config"}, {INSTANCE_KEY: "file"}, NOTHING)
    assert result == ({INSTANCE_KEY: "file"}, [INSTANCE_KEY], [])
    assert layer({}, {}, {INSTANCE_KEY: "file"}, NOTHING) == result


def test_an_empty_instance_key_in_the_env_file_neither_wins_nor_is_reported(layer):
    result = layer({}, {INSTANCE_KEY: "config"}, {INSTANCE_KEY: ""}, NOTHING)
    assert result == ({INSTANCE_KEY: "config"}, [], [])


def test_a_missing_env_file_is_an_empty_one(tmp_path):
    for path in (str(tmp_path / "none"), str(tmp_path / "no" / "folder"), os.devnull):
        assert build({}, Table(), Table({"A": "1"}, [path]), NOTHING) == ({"A": "1"}, [], [])


def test_a_variable_removed_from_the_config_or_the_file_is_gone_from_the_next_build(layer):
    inherited = {"HOME": "/home/a"}
    first = layer(inherited, {"OLD": "1"}, {"OLDER": "1"}, NOTHING)
    assert first.variables.keys() == {"HOME", "OLD", "OLDER"}
    assert layer(inherited, {}, {}, NOTHING).variables == {"HOME": "/home/a"}
    assert "OLDER" not in os.environ


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_env_file_reads_the_same_however_it_was_saved(saved, encoding, ending):
    text = "# note\nexport A=1\n\n  B = café  # why\nC=\"x\ny\\n\"\nD='a # b'\nBARE\nE=a=b"
    assert read_file(saved(text.replace("\n", ending).encode(encoding))) == {
        "A": "1",
        "B": "café",
        "C": "x\ny\n",
        "D": "a # b",
        "E": "a=b",
    }


def test_references_see_the_other_layers_but_no_secret_and_no_forgery(saved):
    path = saved(
        "PORT=1\nHOST=h\nURL=${HOST}:${PORT}/${NAME}\nLEAK=${BOAT_API_KEY:-none}\n"
        "PATH=/bin:${PATH}\nRAW='${HOST}'\nPRICE=$5"
    )
    inherited = {"BOAT_API_KEY": "secret", "PATH": "/usr/bin"}
    got = build(inherited, Table(), Table({"NAME": "db"}, [path]), Owned(port=80)).variables
    names = ("URL", "LEAK", "PATH", "RAW", "PRICE")
    assert [got[name] for name in names] == ["h:80/db", "none", "/bin:/usr/bin", "${HOST}", "$5"]


def test_a_default_may_refer_to_another_variable(saved):
    path = saved("B=b\nX=${A:-${B}/x}\nY=${B:-${A}}\nZ=${A:-${C:-c}}\nTEXT=${spring.name:x}${a-b}")
    assert read_file(path) == {
        "B": "b",
        "X": "b/x",
        "Y": "b",
        "Z": "c",
        "TEXT": "${spring.name:x}${a-b}",
    }


def test_what_a_shell_would_read_otherwise_is_remarked_on_and_a_password_is_not(saved):
    path = saved(
        "HOST=h\nURL=http://$HOST/\nPATH=$PATH:/x\nAT=$(date)\nexport A=1 B=hunter2\n"
        "PASSWORD=pa$word$(x\nTEXT='$HOST'\nOPTS=-Da=1 b=2"
    )
    doubts = []
    assert read_file(path, doubts=doubts)["URL"] == "http://$HOST/"
    assert [it.partition(":")[0] for it in doubts] == [
        "line 2 does not expand $HOST",
        "line 3 does not expand $PATH",
        "line 4 has $(...), which is not run",
        "line 5 sets only one variable",
    ]


@pytest.mark.thorough
@pytest.mark.parametrize("piece", ["${A:-", "${A:-${B}", "${A:-${", "$(", "${A", "\u201c", "$A "])
def test_a_file_full_of_unfinished_references_is_read_to_its_end(saved, piece):
    with pytest.raises(EnvFileError):  # In quadratic time, this would run into the test's timeout.
        read_file(saved(("A=" + piece * (900_000 // len(piece.encode())) + "x").encode()))


BOMB = "A=" + "x" * 100_000 + "\n"
MISTAKES = {
    "line 3 is not NAME=value": 'A=1\n\nB="hunter2\n',
    "line 2 is not NAME=value": "A=1\nB: hunter2\n",
    "line 1 is not NAME=value": "hunter2+/x\n",
    "line 2 is not UTF-8": b"A=1\nB=hunter2\xe9\n",
    "line 1 is not UTF-8": "A=hunter2".encode("utf-16-le"),
    "at most 1 MiB": "#" * (1 << 20) + "\n",
    "line 2: a variable must be shorter than 128 KiB": BOMB + "B=" + "${A}" * 100_000,
    "line 11: the variables add up": BOMB + "B=${A}\n" * 100,
    "line 4 is not NAME=value": "A=1\n\n\nB:hunter2\n",
    "line 5 is not NAME=value": "\n\n\nKEY=wrapped\nhunter2\n",
    "line 6 is not NAME=value": "\n" * 5 + "B:=hunter2\n",
    "line 1 has curly quotes": "A=\u201chunter2\u201d",
    "line 1 has a reference that is not": "A=${B:?hunter2}",
    "line 2 has a reference that is not": 'A=1\nB="${A-hunter2}"',
    "line 3 has a reference that is not": "\n\nA=${B:-${C:-${D:-hunter2}}}",
    "line 1 has over 256 spaces": "A=a" + " " * 500_000 + "b",
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_in_an_env_file_is_named_without_quoting_the_line(saved, message):
    path = saved(MISTAKES[message])
    with pytest.raises(EnvFileError, match=message) as caught:
        read_file(path)
    assert path in str(caught.value)
    assert path not in caught.value.problem
    assert "hunter2" not in str(caught.value)


def test_a_fifo_or_a_folder_is_refused_at_once(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(EnvFileError, match="must be a regular file"):
        read_file(str(tmp_path / "fifo"))
    with pytest.raises(EnvFileError, match="Is a directory"):
        read_file(str(tmp_path))

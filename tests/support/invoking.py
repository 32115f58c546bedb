"""The command, run in this process: a tenth of the cost of starting it."""

import json
import sys
from typing import NamedTuple
from unittest import mock

import pytest
from click.testing import CliRunner

from durafold_projections.cli.main import main


class Said(NamedTuple):
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def invoke(*arguments, status=0, given=None):
    with (
        CliRunner().isolation(given) as (out, err, _),
        mock.patch.object(sys, "argv", ["pytest", *map(str, arguments)]),
        mock.patch.object(sys, "path", list(sys.path)),
        mock.patch.object(sys, "dont_write_bytecode", sys.dont_write_bytecode),
    ):
        with pytest.raises(SystemExit) as ended:
            main()
        sys.stdout.flush()
        sys.stderr.flush()
        said = Said(out.getvalue().decode(), err.getvalue().decode())
    assert ended.value.code == status, said
    return said

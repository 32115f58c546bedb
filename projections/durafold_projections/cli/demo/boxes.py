"""The scene in which a program is killed while it creates a cloud sandbox."""

import json
import os

from durafold_projections.cli.demo.stage import Stage


def play(stage: Stage) -> None:
    # Not at the top, since `durafold --help` loads this module.
    from unittest import mock

    from durafold.kits.box.boat.simulator import Simulator

    (stage.folder / "durafold.toml").touch()
    with (
        Simulator() as boat,
        mock.patch.dict(os.environ, BOAT_BASE_URL=boat.base_url, BOAT_API_KEY=boat.api_key),
    ):
        stage.heading("Create a cloud sandbox on a simulated Boat, and die before the reply comes.")
        boat.fail("create", "hold_reply")
        with stage.start("box", "ensure", "ada") as doomed:
            stage.until("the create", boat.boxes)
            stage.kill(doomed.pid)
        boat.heal()
        [made] = boat.boxes()
        [record] = json.loads(stage.read("box", "list", "--json"))["boxes"]
        stage.check(record["box_id"] is None, f"Boat has made {made}, and nobody was told")

        stage.heading("Ask again. The log has the key and the bytes of the first request.")
        stage.run("box", "ensure", "ada", "--no-desktop")
        first, second = ((it.headers["idempotency-key"], it.body) for it in boat.calls("create"))
        stage.check(first == second, "the same request was sent again")
        [record] = json.loads(stage.read("box", "list", "--json"))["boxes"]
        stage.check([record["box_id"]] == list(boat.boxes()), "there is one box, and it is ada's")

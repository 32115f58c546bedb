"""The simulator, as Boat's own client and a bare HTTP client see it."""

import boat_sdk
import httpx
import pytest
from boat_sdk.exceptions import ApiException

from durafold import Error, UsageError
from durafold.box import Simulator
from durafold.kits.box.boat.faults import REFUSALS, Fault

BODY = boat_sdk.CreateSandboxRequest(ttlSeconds=28800, noEnv=True)


def connect(sim, key="boat_one"):
    configuration = boat_sdk.Configuration(host=sim.base_url, access_token=key, retries=0)
    assert configuration.host.startswith("http://127.0.0.1:") and configuration.proxy is None
    return boat_sdk.BoatApi(boat_sdk.ApiClient(configuration))


@pytest.fixture
def api(sim):
    return connect(sim)


def create(api, key=None, body=BODY):
    return api.create(idempotency_key=key, create_sandbox_request=body).sandbox.id


def refusal(call, *arguments, **options):
    """The status and the code, of an error that Boat's own model of one accepts."""
    with pytest.raises(ApiException) as raised:
        call(*arguments, **options)
    envelope = boat_sdk.ErrorEnvelope.from_json(raised.value.body)
    assert (envelope.status, envelope.code) == (raised.value.status, envelope.error.code)
    return envelope.status, envelope.code


def post(sim, path, headers=(), method="POST", **options):
    headers = {"Authorization": "Bearer boat_one", **dict(headers)}
    with httpx.Client(trust_env=False, verify=False) as client:
        return client.request(method, sim.base_url + path, headers=headers, **options)


def test_boats_own_client_takes_a_sandbox_through_its_life(api):
    created = api.create(create_sandbox_request=BODY)
    id = created.sandbox.id
    assert (created.status, created.ttl_seconds) == ("provisioning", 28800)
    assert api.get(id).sandbox.state == "ready"
    assert api.update(id, boat_sdk.UpdateSandboxRequest(name="mine")).sandbox.name == "mine"
    ran = api.command(id, boat_sdk.CommandRequest(command="echo hi")).actual_instance
    assert (ran.exit_code, ran.stdout, ran.timed_out) == (0, "hi\n", False)
    assert id in api.desktop(id).desktop_url
    assert api.limits().active_sandboxes == 1
    assert api.stop(id).id == id and api.get(id).sandbox.state == "archived"
    command = boat_sdk.CommandRequest(command="true")
    assert refusal(api.command, id, command) == (409, "sandbox_not_ready")
    assert api.resume(id).id == id and api.get(id).sandbox.state == "ready"
    assert refusal(api.delete_sandbox, "bx_22222222", id)[0] == 409
    operation = api.delete_sandbox(id, id).operation
    assert api.get_deletion_operation(operation.id).operation.status == "completed"
    assert refusal(api.get, id) == (404, "not_found") and not api.sandboxes().sandboxes


def test_a_stop_is_an_operation_that_may_fail_until_a_resume_ends_it(sim, api):
    id = create(api)
    sim.fail("stop", "failing")
    first = api.stop(id).operation
    sandbox = api.get(id).sandbox
    assert (sandbox.state, sandbox.stop.status) == ("ready", "failing") and sandbox.stop.error
    assert api.stop(id).operation.id == first.id
    api.resume(id)
    assert api.get(id).sandbox.stop.status == "superseded"
    assert api.stop_with_http_info(id).status_code == 202
    again = api.stop_with_http_info(id)
    assert (again.status_code, again.data.operation.status) == (200, "completed")


def test_a_killed_command_and_a_deadline_have_boats_shape(sim, api):
    id = create(api)
    sim.fail("exec", "oom_killed")
    for line, signal, oom in (("true", "SIGKILL", True), ("kill -15 $$", "SIGTERM", False)):
        ran = api.command(id, boat_sdk.CommandRequest(command=line)).actual_instance
        assert (ran.exit_code, ran.signal, ran.oom_killed, ran.timed_out) == (
            None,
            signal,
            oom,
            False,
        )
    before = api.get(id).sandbox.archive_after
    sim.advance(1000)
    after = api.update(id, boat_sdk.UpdateSandboxRequest(ttlSeconds=28800)).sandbox.archive_after
    assert (after - before).total_seconds() >= 999


def test_an_organization_shares_a_sandbox_unless_it_is_made_private(api):
    shared = boat_sdk.CreateSandboxRequest(noEnv=True, visibility="shared")
    assert refusal(create, api, body=shared) == (400, "not_org_sandbox")
    with Simulator(organization=True) as sim:
        api, teammate = connect(sim), connect(sim, "boat_two")
        id = create(api)
        create(api, body=boat_sdk.CreateSandboxRequest(noEnv=True, visibility="private"))
        assert [it.access for it in teammate.sandboxes().sandboxes] == ["use", "view"]
        assert api.unshare(id).sandbox.visibility == "private"
        assert refusal(teammate.command, id, boat_sdk.CommandRequest(command="true"))[0] == 403


def test_a_key_stands_for_one_body_in_one_account_for_a_day(sim, api):
    id = create(api, "k")
    replay = api.create(idempotency_key="k", create_sandbox_request=BODY)
    assert (replay.sandbox.id, replay.status) == (id, "ready")
    other_body = boat_sdk.CreateSandboxRequest(ttlSeconds=60)
    assert refusal(create, api, "k", other_body) == (409, "idempotency_key_reused")
    stranger = connect(sim, "boat_two")
    assert create(stranger, "k") != id and refusal(stranger.get, id)[0] == 404
    sim.advance(86400)
    assert create(api, "k") != id


def test_lists_come_in_pages_and_can_be_filtered(sim, api):
    ids = [sim.add_box(f"a-{number}", api_key="boat_one") for number in range(5)]
    stopped = sim.add_box("b", "archived", "boat_one")
    seen, cursor = [], None
    for more in (True, True, False):
        page = api.sandboxes(limit=2, cursor=cursor, name_prefix="a-")
        seen, cursor = seen + [it.id for it in page.sandboxes], page.page_info.next_cursor
        assert page.page_info.has_more is more
    assert seen == ids
    assert [it.id for it in api.sandboxes(state="archived").sandboxes] == [stopped]


def test_a_trial_is_held_to_its_ttl_and_to_two_running_sandboxes():
    with Simulator(trial=True) as sim:
        api, short = connect(sim), boat_sdk.CreateSandboxRequest(ttlSeconds=7200)
        assert refusal(create, api) == (400, "trial_auto_stop_required")
        assert create(api, body=short) != create(api, body=short)
        assert refusal(create, api, body=short) == (429, "limit_reached")


@pytest.mark.parametrize("kind", REFUSALS)
def test_a_refusal_has_boats_shape_strikes_as_often_as_asked_and_does_nothing(sim, api, kind):
    sim.fail("create", kind, 2)
    assert refusal(create, api) == refusal(create, api) == (REFUSALS[kind][0], kind)
    assert [create(api)] == list(sim.boxes())


def test_a_blocked_deletion_has_boats_shape(sim, api):
    id = create(api)
    sim.fail("operation", "blocked")
    operation = api.get_deletion_operation(api.delete_sandbox(id, id).operation.id).operation
    assert (operation.status, operation.stage) == ("blocked", "waiting_for_uploads")


@pytest.mark.parametrize(("kind", "made"), [("lose_request", 0), ("lose_reply", 1)])
def test_a_lost_reply_was_carried_out_and_a_lost_request_was_not(sim, kind, made):
    sim.fail("create", kind)
    with pytest.raises(httpx.RemoteProtocolError):
        post(sim, "/sandboxes")
    assert len(sim.boxes()) == made


def test_a_cancelled_sandbox_is_shown_once(sim):
    sim.fail("create", "cancelled")
    path = "/sandboxes/" + post(sim, "/sandboxes").json()["sandbox"]["id"]
    shown = post(sim, path, method="GET").json()["sandbox"]
    assert (sorted(shown), shown["state"]) == (["error", "id", "state"], "cancelled")
    assert post(sim, path, method="GET").status_code == 404


def test_faults_are_switched_over_http(sim):
    fault = {"route": "create", "kind": "rate_limited", "times": None, "retry_after": 7}
    assert post(sim, "/simulator/faults", json=fault).status_code == 200
    assert [post(sim, "/sandboxes").headers["retry-after"] for _ in range(2)] == ["7", "7"]
    post(sim, "/simulator/faults", method="DELETE")
    assert post(sim, "/sandboxes").status_code == 202
    for bad in ({}, [], fault | {"kind": ["x"]}, fault | {"times": 0}, fault | {"extra": 1}):
        assert post(sim, "/simulator/faults", json=bad).status_code == 400


def test_a_command_is_recorded_and_never_run(sim, api, tmp_path):
    id, line = create(api), f"touch {tmp_path}/ran"
    ran = api.command(id, boat_sdk.CommandRequest(command=line)).actual_instance
    assert ran.exit_code == 127 and "nothing is run" in ran.stderr
    api.command(id, boat_sdk.CommandRequest(command=f"echo $({line}) > {tmp_path}/out"))
    assert not list(tmp_path.iterdir()) and sim.boxes()[id].commands[0] == line


@pytest.mark.parametrize(
    ("status", "options"),
    [
        (401, {"headers": {"Authorization": ""}}),
        (403, {"headers": {"Origin": "https://page.invalid"}}),
        (403, {"headers": {"Host": "page.invalid"}}),
        (400, {"content": b"\xff{"}),
        (400, {"content": b"[" * 100_000}),
        (400, {"json": {"ttlSeconds": "long"}}),
        (400, {"json": {"name": ""}}),
    ],
)
def test_a_web_page_or_a_bad_request_is_turned_away(sim, status, options):
    assert post(sim, "/sandboxes", **options).status_code == status
    assert not sim.boxes()


def test_it_listens_on_loopback_only_and_not_after_its_block():
    with Simulator() as sim:
        address = sim._server.socket.getsockname()
        with pytest.raises(Error, match="in use") as raised, Simulator(port=address[1]):
            pass
        listener = sim._server.socket
    assert (address[0], raised.value.code) == ("127.0.0.1", "port_unusable")
    assert listener.fileno() == -1


@pytest.mark.parametrize(
    "text", ["create", "make:lose_reply", "create:melt", "get:omit", "get:not_found:0", "a:b:c:d"]
)
def test_a_fault_that_does_not_exist_is_refused(text):
    with pytest.raises(UsageError):
        Fault.parse(text)

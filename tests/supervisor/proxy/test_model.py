from typing import NamedTuple

from durafold import Send
from durafold.supervisor.proxy import model as m
from durafold.supervisor.proxy.model import KEY, proxy
from durafold.testing import Model, Outcome, World, explore, given

A = m.Generation("proxy@1", "a", "127.0.0.1:0", 0)
B = m.Generation("proxy@2", "b", "127.0.0.1:0", 0)
SERVING = [m.ProxyGenerationBegun(A), m.ListenerBound(A.address, 4000), m.ProxyTookOver(A.key)]


def test_the_same_generation_is_not_begun_twice():
    given(proxy, *SERVING).when(m.Begin(A)).then()
    given(proxy, *SERVING).when(m.Begin(m.Generation(A.key, "b", "", 0))).then_refused("key_in_use")


def test_the_old_generation_drains_only_once_the_new_one_serves():
    begun = given(proxy, *SERVING).when(m.Begin(B)).then(m.ProxyGenerationBegun(B))
    assert m.Drain(A, B.key) not in m.pending(begun.state)
    serving = begun.when(m.NoteServing(A.key)).then().when(m.NoteServing(B.key))
    assert m.Drain(A, B.key) in m.pending(serving.then(m.ProxyTookOver(B.key)).state)


def test_the_port_is_remembered_after_down():
    state = given(proxy, *SERVING, m.ProxyClosed(), m.ListenerClosed(), SERVING[0]).state
    assert m.HoldListener(A, A.address, 4000, False, None) in m.pending(state)


def test_maintenance_needs_a_proxy_and_outlasts_it():
    on = m.BeginMaintenance((m.ALL,), 60, None)
    given(proxy).when(on).then_refused("no_proxy")
    begun = m.MaintenanceBegun((m.ALL,), 60, None, 1.0)
    again = given(proxy, *SERVING, begun, m.ProxyClosed(), m.ListenerClosed(), *SERVING)
    again.when(on).then().when(m.EndMaintenance()).then(m.MaintenanceEnded((m.ALL,)))


def test_one_site_cannot_leave_while_all_are_in_maintenance():
    web, everything = (m.MaintenanceBegun((it,), 60, None, 1.0) for it in ("web", m.ALL))
    off = m.EndMaintenance(("api", "web"))
    given(proxy, *SERVING, web).when(off).then(m.MaintenanceEnded(("web",)))
    given(proxy, *SERVING, web, everything).when(off).then_refused("all_in_maintenance")


def test_a_new_page_keeps_the_time_at_which_maintenance_began():
    events = (m.MaintenanceBegun(("web",), 60, page, at) for page, at in (("a", 1.0), ("b", 2.0)))
    assert given(proxy, *SERVING, *events).state.maintenance == {"web": m.Maintenance(1.0, 60, "b")}


class Host(NamedTuple):
    accepting: frozenset = frozenset()
    bound: str | None = None


def configure(scene):
    state = scene.state(proxy, KEY)
    key = next(it for it in ("proxy@1", "proxy@2", "proxy@3", "proxy@4") if it not in state.keys)
    for address in ("here", "there"):
        yield Send(proxy, KEY, m.Begin(m.Generation(key, "", address, 0)))
    yield Send(proxy, KEY, m.Close())
    on = m.BeginMaintenance((m.ALL,), 60, None)
    yield Send(proxy, KEY, m.EndMaintenance() if state.maintenance else on)


def hold(effect: m.HoldListener, attempt, scene):
    address = effect.generation.address
    if not effect.known:
        yield Outcome(m.NoteListening(address, 1), scene.world._replace(bound=address))
    if not effect.known and not effect.error:
        yield Outcome(m.NoteCannotListen(address, "taken"), fault=True)


def regain(scene):
    """What the handler of `HoldListener` does when it has nothing to report."""
    state = scene.state(proxy, KEY)
    if any(isinstance(it, m.HoldListener) and it.known for it in m.pending(state)):
        yield Outcome(world=scene.world._replace(bound=state.address))


def give_up(effect: m.GiveUpListener, attempt, scene):
    yield Outcome(m.NoteGivenUp(), scene.world._replace(bound=None))


def wait(effect: m.FollowRoutes | m.Attend, attempt, scene):
    yield from ()


def await_serving(effect: m.AwaitServing, attempt, scene):
    state, world = scene.state(proxy, KEY), scene.world
    if state.listening and state.address == state.current.address == world.bound:
        accepting = world.accepting & {*state.keys} | {effect.key}
        yield Outcome(m.NoteServing(effect.key), world._replace(accepting=accepting))


def drain(effect: m.Drain, attempt, scene):
    assert effect.successor in scene.world.accepting
    accepting = scene.world.accepting - {effect.generation.key}
    yield Outcome(m.NoteEmptied(effect.generation.key), scene.world._replace(accepting=accepting))


def one_serves_or_none_is_wanted(scene):
    state = scene.state(proxy, KEY)
    if state.current is None:
        return not state.listening
    return state.serving and scene.world.accepting == {state.current.key} and not state.leaving


def test_whatever_is_configured_when_one_generation_ends_up_serving():
    world = World(Host(), [hold, give_up, wait, await_serving, drain], [regain])
    model = Model([proxy], world, commands=[configure], settled=one_serves_or_none_is_wanted)
    assert explore(model, commands=2, faults=2).states > 100

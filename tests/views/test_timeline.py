"""`replay --html`, and its page in headless Chromium."""

import json
import os
import random
import re
import subprocess

import pytest

from durafold import AttemptFailed, Handler, MachineFault, Retry, Send, StorageError, UsageError
from durafold_projections.timeline import lanes as timeline
from tests.cli import deploys
from tests.support.browser import CHROMIUM, browser_tab, settle, visit
from tests.support.machines import journal, write
from tests.support.programs import DURAFOLD, ENVIRONMENT, contents, eventually
from tests.views import trips
from tests.views.support import (
    APP,
    SHOP,
    Charge,
    Count,
    Place,
    Put,
    fill,
    invoke,
    meter,
    opened,
    order,
    shelf,
    ship,
)

pytestmark = pytest.mark.thorough

RED = [207, 36, 48]
AXIS, LANE = 40, 42
_RED_COLUMNS = """([top, bottom, red]) => {
  const canvas = document.getElementById("chart"), counts = {};
  const { data } = canvas.getContext("2d").getImageData(0, top, canvas.width, bottom - top);
  for (let i = 0; i < data.length; i += 4) {
    if (data[i + 3] > 128 && red.every((it, n) => Math.abs(data[i + n] - it) < 60)) {
      counts[i / 4 % canvas.width] = (counts[i / 4 % canvas.width] ?? 0) + 1;
    }
  }
  return Object.entries(counts).map(([x, count]) => [Number(x), count]);
}"""


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("chromium is not on PATH")
    with browser_tab() as tab:
        yield tab


@pytest.fixture
def show(browser, tmp_path):
    """Opens a log's page. It must load nothing, and raise nothing."""
    file, surprises = tmp_path / "timeline.html", []
    listeners = {
        "pageerror": lambda error: surprises.append(error),
        "console": lambda line: line.type == "error" and surprises.append(line.text),
        "request": lambda it: it.url.startswith(file.as_uri()) or surprises.append(it.url),
    }

    def show(data=None, *arguments):
        if data is not None:
            invoke("replay", "--html", file, *arguments, data=data)
        visit(browser, file)
        return browser

    for name, listener in listeners.items():
        browser.on(name, listener)
    yield show
    for name, listener in listeners.items():
        browser.remove_listener(name, listener)
    assert surprises == []


def slide(tab, position):
    tab.evaluate(
        """(value) => Object.assign(document.getElementById("slider"), { value })
           .dispatchEvent(new Event("input"))""",
        position,
    )


def lines(tab, panel):
    return tab.locator(f"{panel} .line").all_text_contents()


def events(data):
    return [json.loads(line) for line in invoke("tail", "--json", data=data).stdout.splitlines()]


def red_columns(tab, top, bottom):
    settle(tab)
    return dict(tab.evaluate(_RED_COLUMNS, [top, bottom, RED]))


def picked_by_click(tab, x, y):
    tab.click("#chart", position={"x": x, "y": y})
    return tab.inner_text("#event .title")


def test_each_instance_has_a_lane_whose_name_pins_its_state(show):
    instances = {f"{it['machine']} {it['key']}" for it in events(SHOP)}
    tab, names = show(SHOP), []
    tab.set_viewport_size({"width": 1400, "height": 2 * (AXIS + LANE * len(instances)) + 2})
    settle(tab)
    top = tab.locator("#chart").bounding_box()["y"]
    for row in range(len(instances)):
        tab.mouse.click(30, top + AXIS + LANE * row + 10)
        names.append(tab.evaluate("document.querySelector('#state .title').firstChild.data"))
    tab.set_viewport_size({"width": 1400, "height": 860})
    assert set(names) == instances and names[0] == "owner supervisor"
    slide(tab, 0)
    assert tab.inner_text("#state .title").startswith(names[-1])


def test_an_owners_crash_is_marked_across_all_lanes(show):
    tab = show(SHOP)
    columns = red_columns(tab, AXIS, AXIS + 4 * LANE)
    x = max(columns, key=columns.get)
    assert columns[x] > 2 * LANE and picked_by_click(tab, x, AXIS + 10) == "OwnerLost"


def test_attempts_are_marked_and_the_state_says_how_they_went(show, tmp_path):
    def charge(effect: Charge, attempt):
        raise AttemptFailed(f"declined {attempt.number}")

    with opened(
        tmp_path / "data", ship, Handler(charge, retry=Retry(attempts=3, delay=0.001))
    ) as engine:
        engine.send(order, "a", Place(), cause="the till")
        eventually(lambda: engine.pending_effects()[0].parked)
    tab = show(tmp_path / "data", *APP)
    columns = red_columns(tab, AXIS + 22, AXIS + LANE)
    marks = [x for x in columns if not any(x - gap in columns for gap in range(1, 9))]
    assert [picked_by_click(tab, x, AXIS + 26) for x in sorted(marks)] == [
        "durafold.EffectFailed",
        "durafold.EffectFailed",
        "durafold.EffectParked",
    ]
    assert "parked after attempt 3" in lines(tab, "#state")[0]
    assert lines(tab, "#event")[-2:] == ["Charge, pending since 1 Placed", "the till (Place)"]
    tab.keyboard.press("p")
    assert 'attempt 2 failed: "declined 2"' in lines(tab, "#state")[0]
    tab.click("#event .link")
    assert lines(tab, "#state")[:2] == ["Charge round=1", 'phase "new" → "charging"']


def test_a_withdrawn_effect_is_shown_as_that_and_is_pending_no_more(show, tmp_path):
    data = tmp_path / "data"
    deploys.place(data, deploys.plain, "a")
    with deploys.worker(data, deploys.screened):
        eventually(lambda: deploys.instances(data)["a"].extra)
    tab = show(data, *deploys.app("screened"))
    slide(tab, 1)
    assert lines(tab, "#event")[-2:] == ["withdrawn Charge", "now pending Screen"]
    assert not any(line.startswith("Charge") for line in lines(tab, "#state"))


def test_the_causes_of_an_event_lead_to_the_latest_request(show):
    tab = show(SHOP)
    tab.fill("#filter", "key:prices type:ProcessExited")
    tab.keyboard.press("Enter")
    [origin] = [line for line in lines(tab, "#event") if " by pid " in line]
    assert origin.startswith("restart by pid")


def test_the_filter_narrows_the_events_and_the_lanes(show):
    tab, every = show(SHOP), events(SHOP)
    for text, wanted in {
        "machine:process key:WEB": lambda it: (it["machine"], it["key"]) == ("process", "web"),
        '"status 503" -key:web': lambda it: "status 503" in str(it) and it["key"] != "web",
        "type:exited (": lambda it: False,
        "": lambda it: True,
    }.items():
        tab.fill("#filter", text)
        settle(tab)
        found = list(filter(wanted, every))
        lanes = len({(it["machine"], it["key"]) for it in found})
        assert tab.inner_text("#position").endswith(f" of {len(found)}"), text
        assert tab.evaluate("document.getElementById('lanes').scrollHeight") == AXIS + LANE * max(
            lanes, 1
        )
    tab.check("#only-trouble")
    slide(tab, 0)
    assert tab.inner_text("#event .title") in ("durafold.EffectFailed", "ProcessExited")


def shelves(data, *puts):
    with opened(data) as engine:
        for key, things in puts:
            engine.send(shelf, key, Put(things))
    return data


def rows(tab):
    settle(tab)
    return [int(it) for it in tab.locator(".row > :first-child").all_text_contents()]


def test_a_reload_shows_the_same_event_filter_zoom_and_pin(show):
    def view():
        settle(tab)
        fields = [tab.input_value(it) for it in ("#seq", "#filter")]
        picture = tab.evaluate("document.getElementById('chart').toDataURL()")
        return fields, tab.inner_text("main"), tab.is_checked("#only-trouble"), picture

    tab = show(SHOP)
    tab.check("#only-trouble")
    tab.check("#by-time")
    tab.fill("#filter", 'machine:process -"a&b #100% +"')
    for key in ("Enter", "ArrowLeft", "f", "ArrowLeft", "+"):
        tab.keyboard.press(key)
    before = view()
    tab.wait_for_url(re.compile(rf"#{before[0][0]}&filter=.*&failures&time&zoom=.*&pin="))
    tab.reload()
    tab.wait_for_selector("body[data-ready]", state="attached")
    assert view() == before


def test_a_key_or_a_field_matches_whole_and_as_it_is_shown(show, tmp_path):
    things = [{"code": 1}, {"code": 137}, {"exit_code": 1}, {"code": "no way"}]
    keys = ["printer-18", "printer-180", "printer-18", "a printer-18"]
    tab = show(shelves(tmp_path / "data", *zip(keys, things, strict=True)), *APP)
    for text, wanted in {
        "key:printer-18": [1, 3],
        "key:printer-18*": [1, 2, 3],
        "machine:shel": [],
        "code=1": [1],
        "code=1*": [1, 2],
        "-code=1 tags=[]": [2, 3, 4],
        'code="no way"': [4],
    }.items():
        tab.fill("#filter", text)
        assert rows(tab) == wanted, text


def test_typing_a_filter_leaves_the_pick_and_the_counts_and_panels_follow_it(show, tmp_path):
    tab = show(shelves(tmp_path / "data", *[(it, {"of": it}) for it in "abab"]), *APP)
    tab.type("#filter", "key:a")
    assert tab.input_value("#seq") == "4" and "does not pass" in tab.inner_text("#event")
    assert tab.inner_text("#summary") == "2 of 4 events · 1 of 2 instances · 0 of 0 failures"
    assert tab.inner_text("#state .title").startswith("shelf a")


def test_the_marks_follow_the_filter(show):
    tab = show(SHOP)
    assert red_columns(tab, 0, AXIS + 4 * LANE)
    tab.fill("#filter", "type:ProcessStarted")
    assert not red_columns(tab, 0, AXIS + 4 * LANE)


def test_the_keys_step_after_enter_and_pin_without_a_pointer(show, tmp_path):
    tab = show(shelves(tmp_path / "data", *[(it, {}) for it in "abab"]), *APP)
    tab.keyboard.press("/")
    tab.keyboard.type("key:a\n")
    tab.keyboard.press("ArrowLeft")
    assert tab.input_value("#seq") == "1"
    tab.fill("#filter", "")
    tab.fill("#seq", "2")
    for key in ("Enter", "f", "ArrowRight"):
        tab.keyboard.press(key)
    assert tab.input_value("#seq") == "3" and tab.inner_text("#state .title").startswith("shelf b")
    tab.keyboard.press("k")
    assert tab.inner_text("#state .title").startswith("shelf a") and tab.is_checked("#pin")


def test_what_is_still_failing_or_parked_is_listed_and_rows_lead_with_the_error(show, tmp_path):
    def charge(effect: Charge, attempt):
        wait = 1000 if attempt.key == "failing" else 0
        raise AttemptFailed(f"declined {attempt.number}", retry_after=wait)

    retry = Retry(attempts=2, delay=0.001)
    with opened(tmp_path / "data", ship, Handler(charge, retry=retry)) as engine:
        engine.send(order, "failing", Place())
        eventually(lambda: engine.pending_effects()[0].failures)
        engine.send(order, "parked", Place())
        eventually(lambda: any(it.parked for it in engine.pending_effects()))
    tab = show(tmp_path / "data", *APP)
    assert lines(tab, "#ailments") == [
        "failing order failing Charge: declined 1 2 durafold.EffectFailed",
        "parked order parked Charge: declined 2 5 durafold.EffectParked",
    ]
    assert 'EffectParked error="declined 2"' in tab.locator(".row").last.text_content()
    tab.fill("#filter", "key:failing")
    tab.click("#ailments .link")
    assert tab.input_value("#seq") == "2"


@pytest.mark.parametrize("most", [1, 100])
def test_a_stranded_instance_is_listed(show, tmp_path, monkeypatch, most):
    monkeypatch.setattr(timeline, "MOST_EVENTS", most)
    deploys.place(data := tmp_path / "data", deploys.plain, "a")
    deploys.strand(data, deploys.failing)
    shelves(data, ("later", {}))
    [line] = lines(show(data), "#ailments")
    assert line.startswith("stranded order a ")


@pytest.mark.parametrize("place", [5000, 9999])
def test_a_long_value_that_changed_is_listed_as_changed(show, tmp_path, place):
    texts = ["x" * 10_000, "x" * place + "y" + "x" * (9999 - place)]
    tab = show(shelves(tmp_path / "data", *[("s", {"text": it}) for it in texts]), *APP)
    assert tab.inner_text("#state .changed").startswith("things.text")
    assert lines(tab, "#event")[1] == "tags []"


def test_spaces_joined_emoji_and_persian_are_shown_as_they_are(show, tmp_path):
    flag = "\U0001f3f4\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f"
    text = f"a   b \U0001f469\u200d\U0001f4bb {flag} \u0645\u06cc\u200c\u0631\u0648\u0645"
    tab = show(shelves(tmp_path / "data", (text, {"text": f"{text} a\u200db"})), *APP)
    assert text in tab.inner_text("#state .title")
    for place in ("#state .changed", "#event .line", "#rows .row"):
        assert f"{text} a\\u200db" in tab.inner_text(place), place


def test_on_a_phone_each_row_shows_its_event_and_the_end_of_its_key(show, tmp_path):
    keys = [f"the-printer-on-the-second-floor-{it}" for it in (1, 2)]
    tab = show(shelves(tmp_path / "data", *[(it, {}) for it in keys]), *APP)
    tab.set_viewport_size({"width": 360, "height": 740})
    settle(tab)
    boxes = [
        tab.locator(it).first.bounding_box() for it in (".name bdi", ".row > :last-child span")
    ]
    width = tab.evaluate("document.documentElement.scrollWidth")
    tab.set_viewport_size({"width": 1400, "height": 860})
    assert width == 360 and all(0 < it["x"] + it["width"] <= 360 for it in boxes)


def test_a_mistyped_machine_is_an_error_and_leaves_the_last_page(tmp_path):
    (file := tmp_path / "t.html").write_text("the last")
    with pytest.raises(UsageError, match="no instance matches --machine proces by"):
        invoke("replay", "--html", file, "--machine", "proces", data=SHOP)
    assert file.read_text() == "the last"


def some_value(chance, depth=0):
    kind = chance.randrange(5 if depth < 2 else 3)
    if kind < 3:
        return chance.choice([None, "a", "b", 2**63 + 1, 2.5])
    if kind == 3:
        return [some_value(chance, depth + 1) for _ in range(chance.randrange(4))]
    names = chance.sample(["x", "y", "__proto__", "constructor"], chance.randrange(4))
    return {name: some_value(chance, depth + 1) for name in names}


def flattened(value, path):
    if not value or not isinstance(value, (dict, list)):
        return [f"{path} {json.dumps(value)}"]
    if isinstance(value, list):
        return [line for n, it in enumerate(value) for line in flattened(it, f"{path}[{n}]")]
    return [line for name, it in value.items() for line in flattened(it, f"{path}.{name}")]


def test_the_slider_shows_the_exact_state_at_each_event(show, tmp_path):
    chance, puts, things = random.Random(1), [], {}
    for _ in range(600):
        things = {**things, chance.choice("abc"): some_value(chance)}
        puts.append(Put(things, frozenset(chance.sample(range(9), chance.randrange(5)))))
    with opened(tmp_path / "data") as engine:
        engine.send_all([Send(shelf, "s", put) for put in puts])
    positions = chance.sample(range(len(puts)), 150)
    shown = show(tmp_path / "data", *APP).evaluate(
        """(positions) => positions.map((value) => {
          Object.assign(document.getElementById("slider"), { value })
            .dispatchEvent(new Event("input"));
          return [...document.querySelectorAll("#state .line")]
            .filter((it) => it.lastChild.data !== "removed")
            .map((it) => it.firstChild.textContent + it.lastChild.data).sort();
        })""",
        positions,
    )
    assert shown == [
        sorted(flattened(puts[n].things, "things") + flattened(sorted(puts[n].tags), "tags"))
        for n in positions
    ]


def test_event_text_stays_text(show, tmp_path):
    text = "</script><img src=x><b id=bold>{x}&amp; <!-- \u202e\x1b"
    with opened(tmp_path / "data") as engine:
        engine.send(shelf, text, Put({text: text}), cause=text)
    tab = show(tmp_path / "data", *APP)
    tab.hover("#chart", position={"x": 30, "y": AXIS + 10})
    assert b"bold" not in (tmp_path / "timeline.html").read_bytes()
    assert tab.locator("img, #bold").count() == 0
    for place in ("#state .title", "#state .changed", "#event .line", "#rows .row", "#tip"):
        assert text[:-2] + "\\u202e\\u001b" in tab.locator(place).last.text_content(), place


def test_a_long_page_can_be_searched_and_stepped_through(show, tmp_path):
    total = 100_000
    with opened(tmp_path / "data") as engine:
        for start in range(0, total, 100):
            engine.send(meter, f"m{start // 100 % 50}", Count(start + 1, 100))
    tab = show(tmp_path / "data", *APP)
    assert tab.inner_text("#summary").startswith(f"{total:,} events · 50 instances")
    assert tab.locator("*").count() < 400
    slide(tab, total - 50)
    assert lines(tab, "#state") == [f"reading {total - 50} → {total - 49}", 'phase "counting"']
    tab.fill("#filter", ":9901}")
    tab.keyboard.press("Enter")
    assert (tab.input_value("#seq"), tab.inner_text("#position")) == ("9901", "1 of 1")


def test_a_longer_log_gives_its_latest_events_on_top_of_the_earlier_state(
    show, tmp_path, monkeypatch
):
    monkeypatch.setattr(timeline, "MOST_EVENTS", 10)
    tab = show(fill(tmp_path / "data", 1000), *APP)
    assert tab.inner_text("#summary").startswith("10 events · 50 instances")
    assert "the latest 10 events" in tab.inner_text("#notes")
    assert lines(tab, "#state")[-1] == "rounds 7"
    assert "Charge" in "".join(lines(tab, "#event"))


def test_without_its_code_a_compacted_machine_has_events_and_effects(show, tmp_path):
    with opened(tmp_path / "data") as engine:
        engine.send(order, "a", Place())
        engine.compact()
    tab = show(tmp_path / "data")
    assert "compacted" in tab.inner_text("#notes") and "--app" in tab.inner_text("#notes")
    assert lines(tab, "#state") == ["Charge round=1"]


def test_a_reducer_that_raises_ends_the_page_there(show, tmp_path):
    with opened(tmp_path / "data") as engine:
        engine.send(journal, "k", write("one", "two", "three"))
    with pytest.raises(MachineFault):
        show(tmp_path / "data", "--app", "tests.views.support:brittle")
    tab = show()
    assert "failed on event 2" in tab.inner_text("#notes") and tab.input_value("#seq") == "1"


def test_the_file_is_private_and_the_log_is_left_alone(tmp_path):
    before, file = contents(SHOP), tmp_path / "t.html"
    said = invoke("replay", "--html", file, "--key", "web", "--at", 30, "--json", data=SHOP).stdout
    ours = [it for it in events(SHOP)[:30] if it["key"] == "web"]
    assert json.loads(said) == {
        "file": str(file),
        "events": len(ours),
        "instances": len({it["machine"] for it in ours}),
        "notes": [],
    }
    assert (os.listdir(tmp_path), file.stat().st_mode & 0o777) == (["t.html"], 0o600)
    assert contents(SHOP) == before
    with pytest.raises(UsageError, match="give a file's name"):
        invoke("replay", "--html", tmp_path, data=SHOP)
    with pytest.raises(StorageError, match=r"missing/t\.html"):
        invoke("replay", "--html", tmp_path / "missing" / "t.html", data=SHOP)


def test_the_page_goes_down_a_pipe_without_trio():
    code = "import sys; sys.modules['trio'] = None; " + DURAFOLD[-1]
    argv = [*DURAFOLD[:-1], code, "replay", "--html", "-", "--data-dir", SHOP]
    page = subprocess.run(argv, capture_output=True, env=ENVIRONMENT, check=True).stdout
    assert page.startswith(b"<!doctype html>") and page.endswith(b"</script>\n")


def test_a_page_that_goes_to_a_descriptor_is_all_that_is_written(tmp_path):
    with (tmp_path / "t.html").open("w+b") as file:
        said = invoke("replay", "--html", f"/dev/fd/{file.fileno()}", data=SHOP).stdout
        assert file.read().endswith(b"</script>\n") and said == ""


def test_a_flows_lane_shows_its_steps_and_leads_to_its_children_without_its_code(show, tmp_path):
    data = trips.record(tmp_path / "data")
    tab, own = show(data), [it for it in events(data) if it["key"] == "lost"]
    seen = []
    for it in own:
        slide(tab, it["seq"] - 1)
        seen.append(tab.inner_text("#state .chip"))
    assert list(dict.fromkeys(seen)) == ["running", "charge", "stay", "refund", "failed"]
    slide(tab, own[3]["seq"] - 1)
    assert lines(tab, "#event")[0].startswith('#2 awaits the child stay(city="Atlantis")')
    assert 'waits.2.arguments.city "Atlantis"' in lines(tab, "#state")
    tab.click("#event .link")
    assert lines(tab, "#event")[0] == 'started as a child of trip lost with city="Atlantis"'
    tab.click("#event .link")
    assert tab.inner_text("#event h2").lower() == f"event {own[3]['seq']}"
    slide(tab, next(it["seq"] for it in events(data) if it["key"] == "early") - 1)
    assert "<img src=x" in lines(tab, "#event")[0] and not tab.locator("img").count()

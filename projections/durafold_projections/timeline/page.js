// Ties the controls to the view. Every change ends in `refresh`.

const $ = (id) => document.getElementById(id);
const count = (number, thing) => `${number.toLocaleString("en")} ${thing}${number === 1 ? "" : "s"}`;

/** Has what `narrow` returns, too. `lane` is whose state is shown, and `nearest` the event that passes
 * the filter and is next to the picked one. */
const view = { picked: -1, nearest: undefined, lane: undefined, pinned: undefined };
const chart = new Chart($("lanes"), $("chart"), $("lanes-extent"), view);
let frame = 0;

function refresh() {
  frame ||= requestAnimationFrame(() => {
    frame = 0;
    chart.draw();
    showRows($("rows"), view);
    const [first, last] = chart.whole();
    writeAddress({
      seq: log.events[view.picked]?.seq, filter: $("filter").value.trim(), failures: $("only-trouble").checked,
      time: chart.byTime, zoom: chart.to - chart.from < (last - first) * 0.9999 && [chart.from, chart.to], pin: view.pinned,
    });
  });
}

function pick(index, reveals = true) {
  if (index === undefined) return;
  const event = log.events[index], position = countWhile(view.shown, (it) => it <= index);
  const nearest = view.shown[Math.max(position - 1, 0)];
  Object.assign(view, { picked: index, nearest, lane: view.pinned ?? log.events[nearest]?.lane ?? view.lanes[0] });
  $("pin").checked = Boolean(view.pinned);
  $("slider").value = position - 1;
  $("slider").ariaValueText = event ? `event ${event.seq}` : "";
  $("seq").value = event?.seq ?? "";
  $("position").textContent = `${view.passes[index] ? position.toLocaleString("en") : "none"} of ${view.shown.length.toLocaleString("en")}`;
  showEvent($("event"), view);
  showState($("state"), view);
  if (event && reveals) chart.reveal(index, view.lane);
  refresh();
}

/** To an event before or after the picked one, which need not be among them. */
function step(among, by) {
  const from = countWhile(among, (it) => (by > 0 ? it <= view.picked : it < view.picked));
  const to = by > 0 ? Math.min(from + by, among.length) - 1 : Math.max(from + by, 0);
  if (by > 0 ? to >= from : to < from) pick(among[to]);
}

function pickSeq(seq) {
  if (seq) pick(Math.max(countWhile(log.events, (it) => it.seq <= seq) - 1, log.events.length ? 0 : -1));
}

function pin(lane) {
  view.pinned = lane;
  pick(view.picked);
}

function filter() {
  Object.assign(view, narrow($("filter").value.trim(), $("only-trouble").checked));
  const share = (some, all, thing) => (view.isNarrowed ? `${some.length.toLocaleString("en")} of ` : "") + count(all, thing);
  $("summary").textContent = [
    share(view.shown, log.events.length, "event"),
    share(view.lanes, log.lanes.length, "instance"),
    share(view.troubles, failures, "failure"),
  ].join(" · ");
  $("slider").max = Math.max(view.shown.length - 1, 0);
  showAilments($("ailments"), view);
  pick(view.picked, false);
}

function followAddress() {
  const given = readAddress();
  $("filter").value = given.filter;
  $("only-trouble").checked = given.failures;
  $("by-time").checked = given.time;
  Object.assign(view, { pinned: given.pin, picked: log.events.length - 1 });
  showAll();
  filter();
  pickSeq(given.seq ?? log.events.at(-1)?.seq);
  if (given.zoom) chart.show(...given.zoom);
}

function zoom(factor) {
  const place = chart.place(view.picked), inSight = chart.from <= place && place <= chart.to;
  chart.zoom(factor, inSight ? place : (chart.from + chart.to) / 2);
  refresh();
}

function showAll() {
  chart.byTime = $("by-time").checked;
  chart.show(...chart.whole());
  refresh();
}

function listen() {
  const actions = {
    "previous": () => step(view.shown, -1), "next": () => step(view.shown, 1),
    "previous-trouble": () => step(view.troubles, -1), "next-trouble": () => step(view.troubles, 1),
    "zoom-in": () => zoom(1 / 3), "zoom-out": () => zoom(3), "zoom-all": showAll,
  };
  const keys = {
    "ArrowLeft": actions.previous, "ArrowRight": actions.next,
    "p": actions["previous-trouble"], "n": actions["next-trouble"],
    "+": actions["zoom-in"], "=": actions["zoom-in"], "-": actions["zoom-out"], "0": showAll,
    "Home": () => pick(view.shown[0]), "End": () => pick(view.shown.at(-1)),
    "/": () => $("filter").focus(),
    "f": () => pin(view.pinned ? undefined : view.lane),
    "j": () => pin(view.lanes[view.lanes.indexOf(view.lane) + 1] ?? view.lane),
    "k": () => pin(view.lanes[view.lanes.indexOf(view.lane) - 1] ?? view.lane),
  };
  for (const [id, action] of Object.entries(actions)) $(id).onclick = action;
  document.onkeydown = (press) => {
    const isTyping = press.target.matches("#filter, #seq");
    if (isTyping && !press.isComposing && ["Enter", "Escape"].includes(press.key)) {
      press.preventDefault();
      press.target.blur();
      if (press.key === "Enter" && press.target.id === "filter") pick(view.nearest);
    }
    if (isTyping || press.ctrlKey || press.metaKey || press.altKey || !keys[press.key]) return;
    press.preventDefault();
    keys[press.key]();
  };
  document.querySelector("main").onclick = $("ailments").onclick = ({ target }) => {
    const index = target.closest("[data-event]")?.dataset.event;
    if (index) pick(Number(index));
  };
  $("rows").onwheel = (turn) => {
    turn.preventDefault();
    if (turn.deltaY) step(view.shown, Math.sign(turn.deltaY) * Math.ceil(Math.abs(turn.deltaY) / 50));
  };
  $("filter").oninput = $("only-trouble").onchange = filter;
  $("by-time").onchange = showAll;
  $("slider").oninput = () => pick(view.shown[$("slider").value]);
  $("seq").onchange = () => pickSeq($("seq").valueAsNumber);
  $("pin").onchange = keys.f;
  window.onhashchange = followAddress;
  $("lanes").onscroll = window.onresize = refresh;
  matchMedia("(prefers-color-scheme: dark)").onchange = refresh;
  listenToChart($("chart"), $("tip"));
}

function listenToChart(canvas, tip) {
  let grip, dragged = false;
  const under = ({ offsetX, offsetY }) => {
    const among = chart.laneAt(offsetY)?.shown ?? view.shown;
    return offsetX >= chart.left && among.length ? chart.nearest(among, offsetX) : undefined;
  };
  canvas.onpointerdown = (press) => {
    [grip, dragged] = [{ x: press.clientX, from: chart.from, to: chart.to }, false];
    canvas.setPointerCapture(press.pointerId);
  };
  canvas.onpointerup = canvas.onpointercancel = () => (grip = undefined);
  canvas.onpointerleave = () => (tip.hidden = true);
  canvas.onpointermove = (move) => {
    if (grip && (dragged ||= Math.abs(move.clientX - grip.x) > 3)) {
      const shift = ((grip.x - move.clientX) / chart.room) * (grip.to - grip.from);
      chart.show(grip.from + shift, grip.to + shift);
      refresh();
    }
    const index = grip ? undefined : under(move), event = log.events[index];
    const label = move.offsetX < chart.left ? chart.laneAt(move.offsetY)?.name
      : event && Math.abs(chart.x(index) - move.offsetX) < 12
        && `${event.seq} ${summary(event).join("").slice(0, 200)}`;
    tip.hidden = !label;
    tip.textContent = plain(label || "");
    tip.style.left = `${Math.max(0, Math.min(move.clientX + 12, innerWidth - 430))}px`;
    tip.style.top = `${move.clientY + 16}px`;
  };
  canvas.onclick = (click) => {
    if (dragged) return;
    if (click.offsetX >= chart.left) return pick(under(click));
    const lane = chart.laneAt(click.offsetY);
    pin(lane === view.pinned ? undefined : lane);
  };
  canvas.onwheel = (turn) => {
    const isZoom = turn.ctrlKey || turn.metaKey;
    if (!isZoom && Math.abs(turn.deltaX) <= Math.abs(turn.deltaY)) return;
    turn.preventDefault();
    const shift = (turn.deltaX / chart.room) * (chart.to - chart.from);
    if (isZoom) chart.zoom(Math.exp(turn.deltaY / 200), chart.placeAt(turn.offsetX));
    else chart.show(chart.from + shift, chart.to + shift);
    refresh();
  };
}

try {
  await load((share) => ($("summary").textContent = `Loading: ${Math.round(100 * share)}%`));
} catch (error) {
  log.notes.push(`This page is damaged, or the browser is too old for it: ${error}`);
}
// The lanes of one machine stay together, with the supervisor's own on top.
const order = [...new Set(["owner", "release", "instance", "process", ...log.lanes.map((it) => it.machine)])];
log.lanes.sort((one, other) => order.indexOf(one.machine) - order.indexOf(other.machine));
$("notes").replaceChildren(...log.notes.map((text) => element("p", "", text)));
const failures = log.events.filter((it) => it.trouble).length;
listen();
followAddress();
document.body.dataset.ready = "";

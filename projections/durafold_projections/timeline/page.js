// Ties the controls to the view. Every change ends in `refresh`.

const $ = (id) => document.getElementById(id);
const count = (number, thing) => `${number.toLocaleString("en")} ${thing}${number === 1 ? "" : "s"}`;

/** `shown` and `troubles` are the events that pass the filter; `lane` is whose state is shown. */
const view = { lanes: [], shown: [], troubles: [], picked: -1, lane: undefined, pinned: undefined };
const chart = new Chart($("lanes"), $("chart"), $("lanes-extent"), view);
let frame = 0;

function refresh() {
  frame ||= requestAnimationFrame(() => {
    frame = 0;
    chart.draw();
    showRows($("rows"), view);
  });
}

function pick(index) {
  if (index === undefined) return;
  const event = log.events[index], position = countWhile(view.shown, (it) => it <= index);
  Object.assign(view, { picked: index, lane: view.pinned ?? event?.lane ?? view.lanes[0] });
  $("slider").value = position - 1;
  $("slider").ariaValueText = event ? `event ${event.seq}` : "";
  $("seq").value = event?.seq ?? "";
  $("position").textContent = `${position.toLocaleString("en")} of ${view.shown.length.toLocaleString("en")}`;
  showEvent($("event"), index);
  showState($("state"), view);
  if (event) chart.reveal(index, view.lane);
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

function filter() {
  const text = $("filter").value.trim(), onlyTrouble = $("only-trouble").checked;
  const passes = parseFilter(text);
  Object.assign(view, { shown: [], troubles: [] });
  for (const lane of log.lanes) Object.assign(lane, { shown: [], failures: [] });
  log.events.forEach((event, index) => {
    if ((onlyTrouble && !event.trouble) || !passes(event)) return;
    view.shown.push(index);
    event.lane.shown.push(index);
    if (event.trouble) view.troubles.push(index);
    // A failed attempt has a mark of its own.
    if (event.trouble && !event.type.startsWith("durafold.")) event.lane.failures.push(index);
  });
  view.lanes = log.lanes.filter((lane) => lane.shown.length || !(text || onlyTrouble));
  $("slider").max = Math.max(view.shown.length - 1, 0);
  const before = countWhile(view.shown, (it) => it <= view.picked);
  pick(view.shown[Math.max(before - 1, 0)] ?? view.picked);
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
  };
  for (const [id, action] of Object.entries(actions)) $(id).onclick = action;
  document.onkeydown = (press) => {
    const isTyping = press.target.matches("#filter, #seq");
    if (isTyping || press.ctrlKey || press.metaKey || press.altKey || !keys[press.key]) return;
    press.preventDefault();
    keys[press.key]();
  };
  document.querySelector("main").onclick = ({ target }) => {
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
  window.onhashchange = () => pickSeq(Number(location.hash.slice(1)));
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
        && `${event.seq} ${event.type} ${inline(event.data).slice(0, 160)}`;
    tip.hidden = !label;
    tip.textContent = plain(label || "");
    tip.style.left = `${Math.max(0, Math.min(move.clientX + 12, innerWidth - 430))}px`;
    tip.style.top = `${move.clientY + 16}px`;
  };
  canvas.onclick = (click) => {
    if (dragged) return;
    if (click.offsetX >= chart.left) return pick(under(click));
    const lane = chart.laneAt(click.offsetY);
    view.pinned = lane === view.pinned ? undefined : lane;
    pick(view.picked);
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
$("summary").textContent = [
  count(log.events.length, "event"),
  count(log.lanes.length, "instance"),
  count(log.events.filter((it) => it.trouble).length, "failure"),
].join(" · ");
view.picked = log.events.length - 1;
listen();
showAll();
filter();
window.onhashchange();
document.body.dataset.ready = "";

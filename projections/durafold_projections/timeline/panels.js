// The list of events, the picked event and the state. Text from the log reaches the page only
// through `element`, which makes text nodes of it.

const MOST_LINES = 200, MOST_ITEMS = 40, MOST_LINKS = 4;

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  for (const child of children) if (child) node.append(typeof child === "string" ? plain(child) : child);
  return node;
}

function link(index) {
  const { seq, type } = log.events[index], node = element("button", "link", `${seq} ${type}`);
  node.dataset.event = index;
  return node;
}

function inline(json) {
  return fieldsOf(json).map(([name, value]) => `${name}=${value}`).join(" ");
}

/** An event in a line: its name, then its fields with the one that says what went wrong first. */
function summary({ type, data, text }) {
  const rank = ([name]) => (/error|problem/.test(name) ? 0 : /reason|message|detail|^code$/.test(name) ? 1
    : name === "idempotency_key" ? 3 : 2);
  const fields = fieldsOf(data).sort((one, other) => rank(one) - rank(other));
  return text ? [text, ""] : [type.replace(/^durafold\./, ""), fields.map(([name, value]) => ` ${name}=${value}`).join("")];
}

function showAilments(panel, { lanes }) {
  const found = lanes.flatMap((lane) => lane.ailments);
  const lines = found.slice(0, MOST_LINES).map(({ lane, kind, text, index }) =>
    element("div", "line", element("b", "bad", kind), " ", element("span", "", lane.name), " ",
      element("span", "faint", text.slice(0, 300)), " ", index !== undefined && link(index)));
  if (found.length > lines.length) lines.push(element("div", "faint", `and ${(found.length - lines.length).toLocaleString("en")} more`));
  panel.hidden = !found.length;
  panel.querySelector("summary").textContent = `Still failing, parked or stranded at the end: ${found.length.toLocaleString("en")}`;
  panel.querySelector("div").replaceChildren(...lines);
}

function titled(title, lines) {
  const more = lines.length - MOST_LINES;
  const rest = more > 0 ? [element("div", "faint", `and ${more.toLocaleString("en")} more`)] : [];
  return lines.length ? [element("h3", "", title), ...lines.slice(0, MOST_LINES), ...rest] : [];
}

function showRows(rows, { shown, picked }) {
  const height = parseFloat(getComputedStyle(rows).getPropertyValue("--row"));
  const count = Math.max(1, Math.floor(rows.clientHeight / height));
  const middle = countWhile(shown, (it) => it < picked);
  const first = Math.max(0, Math.min(middle - (count >> 1), shown.length - count));
  rows.style.setProperty("--seq-width", `${String(log.events.at(-1)?.seq).length}ch`);
  rows.replaceChildren(...shown.slice(first, first + count).map((index) => {
    const { seq, at, lane, trouble } = log.events[index], [title, fields] = summary(log.events[index]);
    const row = element("div", index === picked ? "row picked" : "row",
      element("span", "faint", `${seq}`),
      element("span", "faint", clock(at).time),
      element("span", "name", element("bdi", "", lane.name)),
      element("span", "", element("span", trouble ? "bad" : "", title), element("span", "faint", fields.slice(0, 300))));
    row.dataset.event = index;
    return row;
  }));
}

function showEvent(panel, { picked: index, passes, nearest }) {
  const event = log.events[index];
  if (!event) return panel.replaceChildren();
  if (!passes[index]) {
    return panel.replaceChildren(element("h2", "", `Event ${event.seq}`),
      element("p", "faint", "It does not pass the filter."),
      ...titled("The nearest that does", nearest === undefined ? [] : [element("div", "line", link(nearest))]));
  }
  const { day, time } = clock(event.at);
  const effects = [
    ...(event.closed ?? []).map((id) => log.effects.get(id)).filter(Boolean).map((effect) =>
      element("div", "line", element("span", "faint", effect.done ? "done " : "dropped "), effect.name)),
    ...(event.withdrawn ?? []).map((id) => log.effects.get(id)).filter(Boolean).map((effect) =>
      element("div", "line", element("span", "faint", "withdrawn "), effect.name)),
    ...(event.opened ?? []).map((effect) =>
      element("div", "line", element("span", "faint", "now pending "), effect.name)),
  ];
  panel.replaceChildren(
    element("h2", "", `Event ${event.seq}`),
    element("div", event.trouble ? "title bad" : "title", event.type),
    element("div", "faint", `${event.lane.name} · ${day} ${time}`),
    ...(event.text ? [element("div", "line", event.text)] : []),
    ...fieldsOf(event.data).map(([name, value]) =>
      element("div", "line", element("span", "faint", `${name} `), readable(value))),
    ...titled("The other instance", other(event, index)),
    ...titled("Because", causes(index)),
    ...titled("Effects", effects));
}

/** Of a flow's child, parent or target: its next event, or for a parent its last one. */
function other({ about, type }, index) {
  const lane = about && log.named.get(about.join(" "));
  if (!lane) return [];
  const next = countWhile(lane.events, (it) => it < index);
  const at = lane.events[type === "flow.Started" ? next - 1 : next];
  return at === undefined ? [] : [element("div", "line", `${lane.name} `, link(at))];
}

/** From the event back to whoever asked. A long chain loses its middle. */
function causes(index) {
  const steps = [];
  for (let step; (step = precursor(index)); index = step.index) steps.push(step);
  const lines = steps.slice(0, MOST_LINKS).map(({ effect, index }) =>
    element("div", "line", effect ? `${effect.name}, pending since ` : "after ", link(index)));
  if (steps.length > MOST_LINKS) {
    const count = (steps.length - MOST_LINKS).toLocaleString("en");
    lines.push(element("div", "line", `${count} more, back to `, link(index)));
  }
  const event = log.events[index];
  const origin = event.effect ? `${event.effect.name}, pending since before this page`
    : /^(effect|during):/.test(event.cause) ? "an effect that is not on this page"
    : [event.cause, event.command && `(${event.command})`].filter(Boolean).join(" ");
  return origin ? [...lines, element("div", "line", origin)] : lines;
}

/** A state's leaves by path. Of a long list or dict only the last items and the changed ones. */
function leaves(tree, old, path = "", found = []) {
  const isFlat = (it) => typeof it !== "object" || !Object.keys(it).length;
  const brief = (it) => (typeof it === "object" ? (Array.isArray(it) ? "[]" : "{}") : it);
  if (isFlat(tree)) {
    const was = old === undefined || isFlat(old) ? brief(old) : "…";
    found.push({ path, value: brief(tree), was, changed: was !== brief(tree) });
    return found;
  }
  const earlier = (name) => (typeof old === "object" && Object.hasOwn(old, name) ? old[name] : undefined);
  const inner = (name) => (Array.isArray(tree) ? `${path}[${name}]` : path ? `${path}.${name}` : name);
  const names = Object.keys(tree);
  let hidden = 0, odd = 0;
  const own = [];
  for (const [at, name] of names.entries()) {
    const isLate = !path || at >= names.length - MOST_ITEMS;
    if (isLate || (odd < MOST_ITEMS && !same(tree[name], earlier(name)) && ++odd)) {
      leaves(tree[name], earlier(name), inner(name), own);
    } else {
      hidden++;
    }
  }
  if (hidden) found.push({ path, value: `${hidden.toLocaleString("en")} earlier items are not shown` });
  found.push(...own.slice(0, MOST_LINES * 5));
  const gone = typeof old === "object" ? Object.keys(old).filter((it) => !Object.hasOwn(tree, it)) : [];
  for (const name of gone.slice(0, MOST_ITEMS)) found.push({ path: inner(name), value: "removed", changed: true });
  return found;
}

function same(one, other) {
  return one === other || (typeof one === "object" && JSON.stringify(one) === JSON.stringify(other));
}

function showState(panel, { lane, picked, pinned }) {
  if (!lane) return panel.replaceChildren();
  const stage = stageAt(lane, picked), chip = stage && element("span", "chip", stage);
  if (chip) chip.style.background = `var(${stageColour(stage)})`;
  const parts = [
    element("h2", "", (picked < 0 ? "State" : `State after event ${log.events[picked].seq}`) + (pinned ? " (pinned)" : "")),
    element("div", "title", lane.name, chip),
    ...titled("Pending", pendingAt(lane, picked).slice(0, MOST_LINES + 1).map((it) => pendingLine(it, picked))),
  ];
  if (lane.copies[0] === null) {
    parts.push(element("p", "faint", "To see its state, give --app MODULE:ATTR."));
  } else {
    const fields = leaves(stateAt(lane, picked), stateAt(lane, picked - 1));
    const line = ({ path, value, was, changed }) => element("div", changed ? "line changed" : "line",
      element("span", "faint", `${path} `), changed && was && element("span", "faint", `${readable(was)} → `),
      readable(value));
    parts.push(...titled("Changed", fields.filter((it) => it.changed).map(line)));
    parts.push(...titled("Unchanged", fields.filter((it) => !it.changed).map(line)));
  }
  panel.replaceChildren(...parts);
}

function pendingLine(effect, picked) {
  const { attempt, error, parked } = failureOf(effect, picked) ?? {};
  const { at, command } = effect.name === "Timer" ? JSON.parse(effect.data) : {};
  const fields = command ? `${command} at ${when(at)}` : inline(effect.data);
  const line = element("div", "brief", `${effect.name} `, element("span", "faint", fields));
  line.title = plain(fields);
  const failure = parked ? `parked after attempt ${attempt}` : `attempt ${attempt} failed`;
  return element("div", "line", line, error !== undefined && element("div", "bad", `${failure}: ${JSON.stringify(error)}`));
}

/** A fraction that is, as a time, within a month of the log's own is shown as one. */
function readable(json) {
  const seconds = /^\d{10}\.\d+$/.test(json) ? Number(json) : NaN, month = 30 * 86400;
  const near = seconds > log.events[0]?.at / 1e6 - month && seconds < log.events.at(-1).at / 1e6 + month;
  return near ? when(seconds) : json;
}

function when(seconds) {
  return Math.abs(seconds) < 1e11 ? Object.values(clock(seconds * 1e6)).join(" ") : `${seconds}`;
}

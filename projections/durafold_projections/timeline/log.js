// The log as the page knows it. An event is named by its index in `log.events`.
// The records are those of timeline/lanes.py, and the edits those of timeline/patches.py.

const FEWEST_EDITS_BETWEEN_COPIES = 256;
const MOST_COPIES_A_LANE = 32;
const EFFECT_ROWS = 3;
const BAD_STAGE = /^(failed|failing|lost|error|broken|aborted)$/i;

const log = { lanes: [], events: [], effects: new Map(), named: new Map(), crashes: [], notes: [] };

/** How many of the first items pass `test`, which passes all up to some item and none after. */
function countWhile(items, test) {
  let low = 0, high = items.length;
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (test(items[middle])) low = middle + 1; else high = middle;
  }
  return low;
}

/** What scripts and emoji need: a joiner or a mark of direction beside them, the tags of a flag,
 * and Arabic's signs for numbers. Any other character that is not seen is in the group. */
const UNSEEN = new RegExp("(?<=[\\p{L}\\p{M}\\p{So}\\p{Sk}])(?<![\\0-~])[\\u200c-\\u200f]"
  + "|\\u{1f3f4}[\\u{e0061}-\\u{e007a}]{3,6}\\u{e007f}|[\\u0600-\\u0605\\u06dd]"
  + "|([\\p{Cc}\\p{Cf}\\p{Zl}\\p{Zp}])", "gu");

/** Text with its control characters spelled out, so that none hides or reorders the rest. */
function plain(text) {
  return text.replace(UNSEEN, (needed, it) => (it ? `\\u${it.codePointAt(0).toString(16).padStart(4, "0")}` : needed));
}

async function load(tell) {
  const blocks = [...document.querySelectorAll(".block")];
  for (const [done, block] of blocks.entries()) {
    tell(done / blocks.length);
    const packed = atob(block.textContent), bytes = new Uint8Array(packed.length);
    for (let i = 0; i < bytes.length; i++) bytes[i] = packed.charCodeAt(i);
    const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"));
    for (const record of await new Response(stream).json()) {
      if (record.is === "mark") addEvent(record);
      else if (record.is === "lane") addLane(record);
      else log.notes.push(record.text);
    }
    block.remove();
  }
  for (const lane of log.lanes) lane.ailments = ailmentsOf(lane);
}

function addLane({ machine, key, state, stage, effects, stranded }) {
  const lane = {
    machine, key, name: plain(`${machine} ${key}`), copies: [state], events: [], effects: [], requests: [],
    stages: stage === null ? [] : [{ from: -1, stage }], rows: [],
    attempts: [], parkings: [], successes: [], stranded: stranded ? { problem: stranded } : undefined,
  };
  log.lanes.push(lane);
  log.named.set(`${machine} ${key}`, lane);
  for (const effect of effects) open(lane, effect, -1);
}

function addEvent(event) {
  const index = log.events.length, lane = (event.lane = log.lanes[event.lane]);
  // The clock may have been set back, but the axis only goes forward.
  event.steady = Math.max(event.at, log.events.at(-1)?.steady ?? 0);
  log.events.push(event);
  lane.events.push(index);
  if (event.stage !== undefined) lane.stages.push({ from: index, stage: event.stage });
  if (event.crash) log.crashes.push(index);
  const cause = log.effects.get(/^(?:effect|during):(.*)/.exec(event.cause)?.[1]);
  event.effect = cause;
  if (event.stage !== undefined && cause?.lane !== lane) lane.requests.push(index);
  if (/^durafold\.Effect(Failed|Parked|Resumed)$/.test(event.type)) notice(event, index);
  if (event.type === "durafold.InstanceStranded") lane.stranded = { index, problem: JSON.parse(event.data).problem };
  if (event.type === "durafold.InstanceFreed" || event.stage === "erased") lane.stranded = undefined;
  for (const id of event.withdrawn ?? []) Object.assign(log.effects.get(id) ?? {}, { to: index });
  for (const id of event.closed ?? []) {
    const effect = log.effects.get(id);
    if (effect) Object.assign(effect, { to: index, done: event.cause === `effect:${id}` });
    if (effect?.done) effect.lane.successes.push({ index, effect });
  }
  event.opened = event.opened?.map((effect) => open(lane, effect, index));
}

function open(lane, record, from) {
  let row = lane.rows.findIndex((effects) => effects.at(-1).to <= from);
  if (row < 0) row = Math.min(lane.rows.length, EFFECT_ROWS - 1);
  const effect = { ...record, lane, row, from, to: Infinity, done: false, notices: [] };
  (lane.rows[row] ??= []).push(effect);
  lane.effects.push(effect);
  log.effects.set(effect.id, effect);
  return effect;
}

function notice(event, index) {
  const effect = log.effects.get(JSON.parse(event.data).idempotency_key);
  if (!effect) return;
  effect.notices.push(index);
  const { attempts, parkings } = effect.lane;
  if (event.type === "durafold.EffectFailed") attempts.push({ index, effect });
  if (event.type === "durafold.EffectParked") parkings.push({ index, effect });
}

/** How a pending effect's attempts have gone by that event, if one has failed. */
function failureOf(effect, picked) {
  const told = effect.notices.slice(0, countWhile(effect.notices, (it) => it <= picked));
  const index = told.findLast((it) => log.events[it].type !== "durafold.EffectResumed");
  const { attempt, error } = index === undefined
    ? { attempt: effect.failures, error: effect.error } : JSON.parse(log.events[index].data);
  const parked = told.length ? log.events[told.at(-1)].type === "durafold.EffectParked" : effect.parked;
  return attempt || parked ? { index, attempt: attempt ?? 0, error: error ?? "", parked } : undefined;
}

/** What is wrong with an instance at the end of the page. */
function ailmentsOf(lane) {
  const found = [], end = log.events.length, { stage, from } = lane.stages.at(-1) ?? {};
  if (lane.stranded) found.push({ lane, kind: "stranded", text: lane.stranded.problem, index: lane.stranded.index });
  for (const effect of pendingAt(lane, end)) {
    const { index, error, parked } = failureOf(effect, end) ?? {};
    if (error !== undefined) found.push({ lane, kind: parked ? "parked" : "failing", text: `${effect.name}: ${error}`, index });
  }
  if (BAD_STAGE.test(stage) || stage === "backoff") {
    const index = lane.events.findLast((it) => log.events[it].trouble) ?? (from < 0 ? undefined : from);
    found.push({ lane, kind: stage, text: index === undefined ? "" : summary(log.events[index]).join(""), index });
  }
  return found;
}

/** The event that this one follows from: the one that made its effect pending or, if that is later,
 * the last request from outside that changed the instance's stage. As in why/causes.py. */
function precursor(index) {
  const { effect, lane } = log.events[index];
  if (!effect) return undefined;
  const request = lane.requests[countWhile(lane.requests, (it) => it < index) - 1];
  if (effect.lane === lane && request > effect.from) return { index: request };
  return effect.from < 0 ? undefined : { index: effect.from, effect };
}

/** An event's or an effect's fields, each with its JSON as it was stored, or cut short. */
function fieldsOf(json) {
  const fields = [];
  let depth = 0, start = 1;
  const cut = (end) => {
    const match = /^"((?:[^"\\]|\\.)*)":(.*)$/s.exec(json.slice(start, end));
    if (match) fields.push([match[1], match[2]]);
    start = end + 1;
  };
  for (const { 0: token, index } of json.matchAll(/"(?:[^"\\]|\\.)*"?|[{}[\],]/gs)) {
    if (token === "{" || token === "[") depth++;
    else if (token === "}" || token === "]") depth--;
    if (depth === 0 || (depth === 1 && token === ",")) cut(index);
  }
  return fields;
}

function stageAt(lane, index) {
  return lane.stages[countWhile(lane.stages, (it) => it.from <= index) - 1]?.stage;
}

function pendingAt(lane, index) {
  return lane.effects.filter((effect) => effect.from <= index && index < effect.to);
}

/** The lane's state after that event, from the nearest copy. The caller may change it. */
function stateAt(lane, index) {
  const count = countWhile(lane.events, (it) => it <= index);
  const stride = Math.max(
    FEWEST_EDITS_BETWEEN_COPIES, Math.ceil(lane.events.length / MOST_COPIES_A_LANE));
  const copy = Math.min(Math.floor(count / stride), lane.copies.length - 1);
  const state = structuredClone(lane.copies[copy]);
  for (let done = copy * stride; done < count; ) {
    for (const edit of log.events[lane.events[done]].edits ?? []) apply(state, edit);
    if (++done === lane.copies.length * stride) lane.copies.push(structuredClone(state));
  }
  return state;
}

function apply(state, [path, ...rest]) {
  const own = (tree) => (typeof tree === "string" ? tree : structuredClone(tree));
  const holder = path.slice(0, -1).reduce((tree, name) => tree[name], state), name = path.at(-1);
  if (rest.length === 0) {
    delete holder[name];
  } else if (rest.length === 1) {
    // Not an assignment, since a user's dict may have the key "__proto__".
    const value = own(rest[0]);
    Object.defineProperty(holder, name, { value, writable: true, enumerable: true, configurable: true });
  } else {
    const [start, count, items] = rest, list = holder[name];
    const after = list.splice(start).slice(count);
    for (const item of items) list.push(own(item));
    for (const item of after) list.push(item);
  }
}

/** Local time, as the command shows it. */
function clock(microseconds) {
  const date = new Date(microseconds / 1000);
  const text = new Date(date - date.getTimezoneOffset() * 60000).toISOString();
  return { day: text.slice(0, 10), time: text.slice(11, 23) };
}

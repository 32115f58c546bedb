// The words of the filter, and what passes them.

const WORD = /(-?)(?:(machine|key|type):|([\w.]+)=)?(?:"((?:[^"\\]|\\.)*)"?|(\S*))/g;

const literally = (text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");

function wordsOf(event) {
  return `${event.lane.machine} ${event.lane.key} ${event.type} ${event.command} `
    + `${event.cause} ${event.effect?.name ?? ""} ${event.data} ${event.text ?? ""}`;
}

/** A machine, a key and a field's value match whole, and there `*` stands for any text. */
function parseWord(part, field, text) {
  const whole = (any) => text.split(/\*+/).map(literally).join(any);
  if (part === "machine" || part === "key") {
    const pattern = new RegExp(`^${whole(".*")}$`, "is");
    return (event) => pattern.test(event.lane[part]);
  }
  const [name, value] = [literally(field ?? ""), whole('(?:[^"\\\\]|\\\\.)*?') || '[^]*?'];
  const pattern = new RegExp(!field ? literally(text)
    : `"${name}":(?:"${value}"|${value})[,}]|(?<![\\w.])${name}=(?:"${value}"|${value}(?![\\w.-]))`, "i");
  return (event) => pattern.test(part ? event.type : wordsOf(event));
}

/** A test of an event. Every word must match it, and no word that has a "-" in front. */
function parseFilter(text) {
  const tests = [...text.matchAll(WORD)].filter((it) => it[3] || it[4] || it[5])
    .map(([, not, part, field, quoted, bare]) => {
      const matches = parseWord(part, field, quoted ?? bare);
      return (event) => matches(event) !== Boolean(not);
    });
  return (event) => tests.every((test) => test(event));
}

/** The events, lanes and marks that pass. Each lane gets its own as `shown`, `failures` and `marks`. */
function narrow(text, onlyTrouble) {
  const test = parseFilter(text), isNarrowed = Boolean(text || onlyTrouble);
  const passes = new Uint8Array(log.events.length), shown = [], troubles = [];
  for (const lane of log.lanes) Object.assign(lane, { shown: [], failures: [] });
  log.events.forEach((event, index) => {
    if ((onlyTrouble && !event.trouble) || !test(event)) return;
    passes[index] = 1;
    shown.push(index);
    event.lane.shown.push(index);
    if (event.trouble) troubles.push(index);
    // A failed attempt has a mark of its own.
    if (event.trouble && !event.type.startsWith("durafold.")) event.lane.failures.push(index);
  });
  // One without an event on the page goes by its name.
  const isWanted = (lane) => lane.shown.length || !isNarrowed || (!lane.events.length
    && (!onlyTrouble || lane.ailments.length) && test({ lane, type: "", command: "", cause: "", data: "" }));
  const lanes = log.lanes.filter(isWanted), marked = (marks) => marks.filter((it) => passes[it.index]);
  for (const lane of lanes) {
    const takesPart = (it) => !isNarrowed || passes[it.from] || passes[it.to]
      || it.notices.some((index) => passes[index]) || lane.shown.length === lane.events.length;
    lane.marks = {
      successes: marked(lane.successes), attempts: marked(lane.attempts), parkings: marked(lane.parkings),
      rows: lane.rows.map((row) => row.filter(takesPart)),
    };
    // In a lane's last row effects may overlap, and there a bar stands for all that began before it.
    for (const row of lane.marks.rows) {
      row.forEach((effect, at) => (effect.reach = Math.max(effect.to, row[at - 1]?.reach ?? 0)));
    }
  }
  return { isNarrowed, passes, shown, troubles, lanes, crashes: log.crashes.filter((it) => passes[it]) };
}

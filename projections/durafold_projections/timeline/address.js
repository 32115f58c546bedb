// The view in the page's address, as `#123&filter=key:web&failures&time&zoom=10,50&pin=process/web`.

/** Browsers ignore a page that changes its address several times a second. */
const ADDRESS_PAUSE = 350;
let addressTimer = 0, wantedAddress = "";

const encoded = (text) => encodeURIComponent(text.toWellFormed?.() ?? text).replaceAll("%3A", ":");

function writeAddress({ seq, filter, failures, time, zoom, pin }) {
  wantedAddress = "#" + [
    seq ?? "", filter && `&filter=${encoded(filter)}`, failures && "&failures", time && "&time",
    zoom && `&zoom=${zoom.map((it) => Number(it.toFixed(2)))}`,
    pin && `&pin=${encoded(pin.machine)}/${encoded(pin.key)}`,
  ].filter(Boolean).join("");
  if (!addressTimer) flushAddress();
}

function flushAddress() {
  const isBehind = wantedAddress !== (location.hash || "#");
  if (isBehind) history.replaceState(null, "", wantedAddress);
  // The browser may spell it otherwise.
  wantedAddress = location.hash || "#";
  addressTimer = isBehind ? setTimeout(flushAddress, ADDRESS_PAUSE) : 0;
}

function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1)), pin = given.get("pin");
  const zoom = given.get("zoom")?.split(",").map(Number);
  wantedAddress = location.hash || "#";
  return {
    seq: parseInt(location.hash.slice(1)) || undefined,
    filter: given.get("filter") ?? "", failures: given.has("failures"), time: given.has("time"),
    zoom: zoom?.length === 2 && zoom.every(Number.isFinite) ? zoom : undefined,
    pin: pin ? log.lanes.find((it) => `${it.machine}/${it.key}` === pin) : undefined,
  };
}

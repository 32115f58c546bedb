// The lanes. Only what is in sight is drawn, and at most one mark of a kind for each pixel, so
// the cost of a frame does not depend on the number of events.

const AXIS = 40, LANE = 42, BAND = 17, MARGIN = 16, LETTERS = new Intl.Segmenter();
const STAGE_COLOURS = [
  [BAD_STAGE, "--bad-stage"],
  [/^(gone|\?)$/, "--bad-stage"],
  [/^(running|ready|up|active|open|live|resolved|awake|written|done|serving|succeeded)$/, "--good-stage"],
  [/^(backoff|stopping|draining|dismissing|releasing|deleting|parking|paused)$/, "--wait-stage"],
  [/^(|stopped|exited|down|idle|absent|clear|ended|retired|asleep|moved|new|cancelled)$/, "--idle-stage"],
  [/ing$/, "--busy-stage"],
];

function stageColour(stage) {
  const known = STAGE_COLOURS.find(([pattern]) => pattern.test(stage.toLowerCase()));
  return known?.[1] ?? `--other-${[...stage].reduce((sum, it) => sum + it.charCodeAt(0), 0) % 4}`;
}

class Chart {
  /** `view` has the lanes that pass the filter, the picked event and the pinned lane. */
  constructor(scroller, canvas, extent, view) {
    Object.assign(this, { scroller, canvas, extent, view, byTime: false, from: 0, to: 1 });
    this.pen = canvas.getContext("2d");
  }

  /** Where an event is on the axis. What lies outside the log is put just beyond its ends. */
  place(index) {
    if (index < 0) return this.whole()[0];
    if (index >= log.events.length) return this.whole()[1];
    return this.byTime ? log.events[index].steady - log.events[0].steady : index;
  }

  whole() {
    const last = log.events.length ? this.place(log.events.length - 1) : 0;
    const slack = Math.max(last / 100, this.byTime ? 1000 : 0.5);
    return [-slack, last + slack];
  }

  x(index) {
    const x = this.left + ((this.place(index) - this.from) / (this.to - this.from)) * this.room;
    return Math.min(Math.max(x, this.left - 1000), this.width + 1000);
  }

  placeAt(x) {
    return this.from + ((x - this.left) / this.room) * (this.to - this.from);
  }

  show(from, to) {
    const [first, last] = this.whole();
    const span = Math.min(Math.max(to - from, this.byTime ? 2000 : 8), last - first);
    this.from = Math.min(Math.max((from + to - span) / 2, first), last - span);
    this.to = this.from + span;
  }

  zoom(factor, around) {
    this.show(around - (around - this.from) * factor, around + (this.to - around) * factor);
  }

  reveal(index, lane) {
    const place = this.place(index), half = (this.to - this.from) / 2;
    if (place < this.from || place > this.to) this.show(place - half, place + half);
    const top = this.view.lanes.indexOf(lane) * LANE, { scroller } = this;
    if (top < 0) return;
    this.measure();
    const lowest = top + LANE + AXIS - scroller.clientHeight;
    scroller.scrollTop = Math.min(Math.max(scroller.scrollTop, lowest), top);
  }

  laneAt(y) {
    return y < AXIS ? undefined : this.view.lanes[Math.floor((y - AXIS + this.scroller.scrollTop) / LANE)];
  }

  nearest(indices, x) {
    const place = this.placeAt(x), after = countWhile(indices, (it) => this.place(it) < place);
    const [one, other] = [indices[after - 1] ?? indices[after], indices[after] ?? indices[after - 1]];
    return place - this.place(one) < this.place(other) - place ? one : other;
  }

  measure() {
    const { scroller, canvas } = this;
    const whole = AXIS + Math.max(this.view.lanes.length, 1) * LANE;
    this.extent.style.height = `${whole}px`;
    this.width = scroller.clientWidth;
    this.height = Math.min(whole, Math.floor(parseFloat(getComputedStyle(scroller).maxHeight)));
    this.left = Math.min(230, this.width / 3);
    this.room = this.width - this.left - MARGIN;
    Object.assign(canvas.style, { width: `${this.width}px`, height: `${this.height}px` });
  }

  draw() {
    this.measure();
    const { canvas, pen, view } = this, style = getComputedStyle(canvas), variables = new Map();
    this.variable = (name) =>
      variables.get(name) ?? variables.set(name, style.getPropertyValue(name)).get(name);
    canvas.width = this.width * devicePixelRatio;
    canvas.height = this.height * devicePixelRatio;
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.textBaseline = "middle";
    const scrolled = this.scroller.scrollTop, first = Math.floor(scrolled / LANE);
    const inSight = view.lanes.slice(first, first + Math.ceil(this.height / LANE));
    for (const [row, lane] of inSight.entries()) this.drawLane(lane, AXIS + (first + row) * LANE - scrolled);
    if (!view.lanes.length) this.write(view.isNarrowed ? "Nothing passes the filter." : "No events.", 14, AXIS + LANE / 2, "--faint");
    this.box(0, 0, this.width, AXIS, "--paper");
    this.box(0, AXIS - 1, this.width, 1, "--rule");
    this.box(this.left - 1, 0, 1, this.height, "--rule");
    if (!log.events.length) return;
    this.write(clock(log.events[Math.max(view.picked, 0)].at).day, 14, 12, "--faint");
    this.clipped(() => {
      this.drawAxis();
      this.drawCrashes();
      if (view.picked >= 0) this.drawCursor();
    });
  }

  drawLane(lane, top) {
    const { view } = this, stage = stageAt(lane, view.picked);
    if (lane === view.lane) this.box(0, top, this.width, LANE, "--picked");
    this.box(0, top + LANE - 1, this.width, 1, "--rule");
    this.write(plain(lane.key), 14, top + 13, "--ink", this.left - 24, "600 13px", 0.5);
    const used = this.write(plain(lane.machine), 14, top + 30, "--faint", this.left / 2);
    if (stage) {
      this.box(22 + used, top + 26, 8, 8, stageColour(stage));
      this.write(plain(stage), 34 + used, top + 30, "--faint", this.left - used - 44);
    }
    this.clipped(() => {
      this.drawStages(lane, top + 4);
      const tick = (width, height, colour) => (index) =>
        this.box(Math.round(this.x(index) - width / 2), top + 4 + BAND - height, width, height, colour);
      this.each(lane.shown, (it) => it, 2, tick(1, 4, "--ink"));
      this.each(lane.failures, (it) => it, 1, tick(3, BAND + 2, "--bad"));
      this.drawEffects(lane, top + 4 + BAND + 5);
    });
  }

  drawStages({ stages }, top) {
    this.each(stages, (it) => it.from, 1, ({ from, stage }, at) => {
      const start = Math.max(this.x(from), this.left), end = this.x(stages[at + 1]?.from ?? Infinity);
      this.box(start, top, Math.max(end - start, 1), BAND, stageColour(stage));
      const room = Math.min(end, this.width) - start - 8;
      if (room > Math.min(6 * stage.length, 80)) this.write(plain(stage), start + 5, top + 7, "--ink", room);
    });
  }

  drawEffects(lane, top) {
    const { pen } = this, y = (effect) => top + effect.row * 5;
    for (const row of lane.marks.rows) {
      this.each(row, (it) => it.from, 1, (effect) => {
        const start = this.x(effect.from), end = this.x(effect.reach);
        this.box(start, y(effect) - 1, Math.max(end - start - 1, 1), 2, "--effect");
      });
    }
    this.each(lane.marks.successes, (it) => it.index, 3, ({ index, effect }) => {
      pen.fillStyle = this.variable("--done");
      pen.beginPath();
      pen.arc(this.x(index), y(effect), 2.5, 0, 2 * Math.PI);
      pen.fill();
    });
    this.each(lane.marks.attempts, (it) => it.index, 3, ({ index, effect }) => {
      const x = this.x(index), middle = y(effect);
      this.stroke("--bad", 1.8, [x - 3.5, middle - 3.5, x + 3.5, middle + 3.5]);
      this.stroke("--bad", 1.8, [x - 3.5, middle + 3.5, x + 3.5, middle - 3.5]);
    });
    this.each(lane.marks.parkings, (it) => it.index, 1, ({ index, effect }) =>
      this.box(this.x(index) - 4, y(effect) - 4, 8, 8, "--bad"));
  }

  drawAxis() {
    const { events } = log, rough = ((this.to - this.from) / this.room) * 150;
    const steps = this.byTime
      ? [0.001, 0.005, 0.02, 0.1, 0.5, 1, 2, 5, 15, 60, 300, 900, 3600, 21600, 86400].map((it) => it * 1e6)
      : [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10000];
    const step = steps.find((it) => it >= rough) ?? Math.ceil(rough / steps.at(-1)) * steps.at(-1);
    const origin = this.byTime ? events[0].steady : events[0].seq;
    for (let at = Math.ceil((this.from + origin) / step) * step; at - origin < this.to; at += step) {
      const event = events[at - origin];
      if (!this.byTime && !event) continue;
      const { day, time } = clock(this.byTime ? at : event.at);
      const label = !this.byTime ? `${event.seq}  ${time.slice(0, 8)}`
        : step < 1e6 ? time : step < 3600e6 ? time.slice(0, 8) : `${day} ${time.slice(0, 5)}`;
      const x = Math.round(this.left + ((at - origin - this.from) / (this.to - this.from)) * this.room);
      this.box(x, 5, 1, 14, "--rule");
      this.write(label, x + 5, 12, "--faint");
    }
  }

  drawCrashes() {
    let free = -Infinity;
    this.each(this.view.crashes, (it) => it, 3, (index) => {
      const x = Math.round(this.x(index));
      this.pen.setLineDash([4, 3]);
      this.stroke("--bad", 1.5, [x, 23, x, this.height]);
      this.pen.setLineDash([]);
      const start = x + 100 < this.width ? x + 5 : x - 92;
      if (x >= this.left && x <= this.width && start > free) {
        free = start + 10 + this.write("owner crashed", start, 30, "--bad", Infinity, "600 11px");
      }
    });
  }

  drawCursor() {
    const x = Math.round(this.x(this.view.picked));
    this.box(x - 1, 22, 2, this.height, "--accent");
    this.box(x - 4, 20, 8, 6, "--accent");
  }

  /** Visits the items in sight and the one before. Of those within `gap` pixels, it visits the
   * first and the last, since the last may reach far. */
  each(items, indexOf, gap, visit) {
    const before = (x) => {
      const place = this.placeAt(x);
      return countWhile(items, (it) => this.place(indexOf(it)) < place);
    };
    for (let at = Math.max(before(this.left) - 1, 0); at < items.length; ) {
      const x = this.x(indexOf(items[at]));
      if (x > this.width + MARGIN) return;
      visit(items[at], at);
      at = Math.max(at + 1, before(x + gap) - 1);
    }
  }

  clipped(draw) {
    this.pen.save();
    this.pen.beginPath();
    this.pen.rect(this.left, 0, this.width, this.height);
    this.pen.clip();
    draw();
    this.pen.restore();
  }

  box(x, y, width, height, colour) {
    this.pen.fillStyle = this.variable(colour);
    this.pen.fillRect(x, y, width, height);
  }

  stroke(colour, width, [x1, y1, x2, y2]) {
    const { pen } = this;
    Object.assign(pen, { strokeStyle: this.variable(colour), lineWidth: width });
    pen.beginPath();
    pen.moveTo(x1, y1);
    pen.lineTo(x2, y2);
    pen.stroke();
  }

  /** Cuts the text to fit, and returns its width. `end` is the share to keep of its end, where keys differ. */
  write(whole, x, y, colour, room = Infinity, font = "11px", end = 0) {
    const { pen } = this;
    Object.assign(pen, { font: `${font} ${this.variable("--sans")}`, fillStyle: this.variable(colour) });
    let text = whole;
    if (pen.measureText(whole).width > room) {
      const letters = Array.from(LETTERS.segment(whole), (it) => it.segment);
      for (let kept = Math.min(letters.length - 1, 120); kept >= 0 && pen.measureText(text).width > room; kept--) {
        const start = Math.floor(kept * (1 - end));
        text = `${letters.slice(0, start).join("")}…${letters.slice(letters.length - kept + start).join("")}`;
      }
    }
    pen.fillText(text, x, y);
    return pen.measureText(text).width;
  }
}

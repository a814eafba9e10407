// A `TimeChart` of contents.py.

const OUTAGE = "#3b3550";
const NO_ROWS = "#c3c9d1";
const SHAPES = { estimate: "line", readings: "dots", suspects: "dots" };
const FIGURES = { tickmode: "auto", nticks: 6, exponentformat: "SI", minexponent: 6, separatethousands: true };

class TimeChart {
  /** Charts in one `group` zoom together. */
  constructor(place, chart, group = [], range = null) {
    this.chart = chart;
    this.group = group;
    group.push(this);
    this.range = range ?? report.time.whole;
    this.span = null; // the one that the tip describes
    this.lines = chart.lines
      .map((line) => ({ ...line, ...envelope(line.envelope, line.column, line.scale), shown: true }))
      .filter((line) => line.dead?.some(Boolean) || !line.low.every(isNaN));
    this.flags = this.flagsThatOccur();

    const title = chart.unit ? `${chart.title} [${chart.unit}]` : chart.title;
    this.plot = new Plot(`${title}. The arrows move through time, and plus and minus zoom.`, chart.height);
    const zoom = (factor) => this.zoom(factor);
    const reset = () => this.show(report.time.whole);
    const head = element("div", { class: "card-head" }, element("h3", {}, title), zoomButtons(zoom, reset));
    place.append(element("div", { class: "time-chart" }, head, this.plot.element, this.legend(), caption(chart.text)));

    const move = (by) => this.moveTo((this.span ?? report.time.nearest(this.range[0]) - Math.sign(by)) + by);
    const page = Math.ceil(report.time.count / 20);
    this.plot.onKeys({
      ArrowLeft: ({ shiftKey }) => move(shiftKey ? -page : -1),
      ArrowRight: ({ shiftKey }) => move(shiftKey ? page : 1),
      Home: () => this.moveTo(0),
      End: () => this.moveTo(Infinity),
      Escape: () => this.plot.hideTip(),
      ...zoomKeys(zoom, reset),
    });
    this.plot.element.addEventListener("mousemove", (event) => this.point(event));
    this.drawn = this.draw().then((graph) => {
      graph.on("plotly_doubleclick", reset);
      graph.on(
        "plotly_relayout",
        (change) => "xaxis.range[0]" in change && this.show(graph.layout.xaxis.range.map(timeOf)),
      );
    });
  }

  flagsThatOccur() {
    const { time } = report;
    const flags = time.flags.map(({ label, colour, counts, is_washed }) => ({
      label,
      colour,
      any: (span) => counts[span] > 0,
      all: (span) => is_washed && counts[span] === time.steps[span],
      words: (span) => (counts[span] < time.steps[span] ? `${label} in ${decimal(counts[span])} of the steps` : label),
    }));
    const mortal = this.lines.filter((line) => line.dead);
    flags.push({
      label: "no supply",
      colour: OUTAGE,
      any: (span) => mortal.some((line) => line.dead[span]),
      all: (span) => mortal.some((line) => line.dead[span] && isNaN(line.low[span])),
      words: () => null, // each line says so itself
    });
    return flags.filter((flag) => time.runs(flag.any).length);
  }

  legend() {
    const entries = [...new Set(this.lines.map((line) => line.label))].map((label) => {
      const lines = this.lines.filter((line) => line.label === label);
      const toggle = (shown) => {
        for (const line of lines) line.shown = shown;
        this.draw();
      };
      return { label, colour: lines[0].colour, shape: SHAPES[lines[0].style], toggle };
    });
    const banded = this.lines.find((line) => line.band?.some(isFinite));
    if (banded) entries.push({ label: "95% band", colour: translucent(banded.colour, 0.2), shape: "area" });
    if (this.chart.limits.length) entries.push({ label: "limit", colour: ALARM, shape: "dashes" });
    const flags = new Map(this.flags.map(({ label, colour }) => [colour, label.endsWith("event") ? "event" : label]));
    for (const [colour, label] of flags) entries.push({ label, colour, shape: "area" });
    if (report.time.breaks.size) entries.push({ label: "no rows", colour: NO_ROWS, shape: "area" });
    return legend(entries);
  }

  /** It holds the estimates, their bands and the nearest limit. Readings may triple it, or stretch it at will in a meter's chart. */
  verticalRange(spans) {
    const { limits, holds_readings, from_zero } = this.chart;
    const widest = limits.length > 1 ? limits.at(-1) - limits[0] : Infinity; // a doubt about the supply spans the whole voltage
    const extent = (lines) => {
      let [bottom, top] = [Infinity, -Infinity];
      for (const { low, high, band } of lines) {
        for (const span of spans.filter((span) => !isNaN(low[span]))) {
          const reach = Math.min(band?.[span] || 0, widest);
          bottom = Math.min(bottom, low[span] - reach);
          top = Math.max(top, high[span] + reach);
        }
      }
      return [bottom, top];
    };
    const shown = this.lines.filter((line) => line.shown);
    let [bottom, top] = extent(shown.filter((line) => holds_readings || line.style === "estimate"));
    if (bottom > top) [bottom, top] = extent(shown);
    if (bottom > top) [bottom, top] = limits.length ? [Math.min(...limits), Math.max(...limits)] : [0, 1];
    const distance = (limit) => Math.max(bottom - limit, limit - top);
    const held = [...limits].sort((a, b) => distance(a) - distance(b)).slice(0, 1);
    if (from_zero) held.push(0);
    [bottom, top] = [Math.min(bottom, ...held), Math.max(top, ...held)];

    const [least, most] = [2 * bottom - top, 2 * top - bottom];
    for (const { low, high } of shown) {
      for (const value of spans.flatMap((span) => [low[span], high[span]])) {
        if (least <= value && value <= most) [bottom, top] = [Math.min(bottom, value), Math.max(top, value)];
      }
    }
    const margin = 0.07 * (top - bottom || Math.abs(top) || 1);
    return [bottom - margin, top + margin];
  }

  draw() {
    const { time } = report;
    const [from, to] = this.range;
    const spans = spansOf([0, time.count]).filter((span) => time.right[span] >= from && time.left[span] <= to);
    const range = this.verticalRange(spans);
    const shown = this.lines.filter((line) => line.shown);
    const estimates = shown.filter((line) => line.style === "estimate");
    const breaks = [...time.breaks].map((span) => [time.text.right[span - 1], time.text.left[span]]);
    const traces = [
      shade(breaks, translucent(NO_ROWS, 0.5)),
      ...this.flags.flatMap(flagTraces),
      ...estimates.flatMap(bandTraces),
      ...estimates.flatMap(estimateTraces),
      ...shown.filter((line) => line.style !== "estimate").flatMap((line) => readingTraces(line, range, spans.length)),
    ];
    const line = { color: ALARM, width: 1, dash: "dash" };
    const ticks = {
      ticks: "outside",
      tickcolor: RULE,
      tickangle: 0,
      nticks: Math.ceil(this.plot.element.clientWidth / 85),
    };
    if (time.count === 1) Object.assign(ticks, { tickvals: time.text.middle, ticktext: [literal(time.describe(0))] });
    return this.plot.draw(traces, {
      hovermode: false,
      margin: { l: 48, r: 4, t: 4, b: 34 },
      xaxis: { type: "date", range: this.range.map(isoTime), showline: true, showgrid: false, ...ticks },
      yaxis: { range, fixedrange: true, overlaying: "y2", ...FIGURES },
      yaxis2: { range: [0, 1], fixedrange: true, visible: false },
      shapes: this.chart.limits.map((y) => ({ type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y, line })),
    });
  }

  show([from, to]) {
    const [start, end] = report.time.whole;
    const width = clamp(to - from, Math.min(4 * report.time.step, end - start), end - start);
    const left = clamp((from + to - width) / 2, start, end - width);
    for (const chart of this.group) {
      chart.range = [left, left + width];
      chart.plot.hideTip();
      chart.draw();
    }
  }

  /** About the span that was last pointed at. */
  zoom(factor) {
    const [from, to] = this.range;
    const centre = this.span === null ? (from + to) / 2 : report.time.middle[this.span];
    this.show([centre - (factor * (to - from)) / 2, centre + (factor * (to - from)) / 2]);
  }

  moveTo(wanted) {
    const span = clamp(wanted, 0, report.time.count - 1);
    const [from, to] = this.range;
    const time = report.time.middle[span];
    if (time < from || time > to) this.show([time - (to - from) / 2, time + (to - from) / 2]);
    this.describeSpan(span);
  }

  point({ clientX }) {
    const { left, width } = this.plot.area;
    const share = (clientX - this.plot.element.getBoundingClientRect().left - left) / width;
    if (share < 0 || share > 1) return this.plot.hideTip();
    const { time } = report;
    const instant = this.range[0] + share * (this.range[1] - this.range[0]);
    const next = time.breakAt(instant);
    if (next) this.mark(time.right[next - 1], time.left[next], element("b", {}, time.describeBreak(next)));
    else this.describeSpan(time.nearest(instant));
  }

  describeSpan(span) {
    const { time } = report;
    this.span = span;
    const notes = this.flags.filter((flag) => flag.any(span)).map((flag) => flag.words(span));
    this.mark(
      time.left[span],
      time.right[span],
      element("b", {}, time.describe(span)),
      this.lines.filter((line) => line.shown).map((line) => this.describeLine(line, span)),
      notes.filter(Boolean).map((note) => element("small", {}, note)),
    );
  }

  describeLine({ label, style, colour, low, high, band, dead, resolution, base_volts, mean_ms }, span) {
    const digits = clamp(-Math.ceil(Math.log10(resolution) - 1e-6), 0, 8);
    const spread = (least, most, places) => [...new Set([decimal(least, places), decimal(most, places)])].join(" to ");
    const row = (value, ...details) =>
      element(
        "div",
        {},
        swatch(colour, SHAPES[style]),
        `${label}: `,
        value,
        details.filter(Boolean).map((text) => element("small", {}, text)),
      );
    if (isNaN(low[span])) {
      if (style === "suspects") return null;
      return row(dead?.[span] ? "no supply" : style === "readings" ? "no reading" : "no value");
    }
    const volts = base_volts
      ? ` (${spread(low[span] * base_volts, high[span] * base_volts, +(base_volts < 1000))} V)`
      : "";
    return row(
      [element("b", {}, `${spread(low[span], high[span], digits)} ${this.chart.unit}`), volts],
      isFinite(band?.[span]) && `95% band ${spread(low[span] - band[span], high[span] + band[span], digits)}`,
      mean_ms && `mean over ${duration(mean_ms)}`,
      dead?.[span] && "no supply for part of this time",
    );
  }

  mark(from, to, ...lines) {
    const { left, top, width, height } = this.plot.area;
    const [start, end] = this.range;
    const [x0, x1] = [from, to].map((time) => left + width * clamp((time - start) / (end - start), 0, 1));
    Object.assign(this.plot.cursor.style, {
      left: `${x0}px`,
      top: `${top}px`,
      width: `${x1 - x0}px`,
      height: `${height}px`,
    });
    this.plot.cursor.hidden = false;
    this.plot.showTip({ x: (x0 + x1) / 2, y: top + height / 2, foot: top + height }, ...lines);
  }
}

// A `FeederMap` of contents.py.

const WIRE = "#98a2ae";
const SERVICE = "#c3c9d1";
const DRAWN = 6000; // marks at once. Zooming in shows the rest
const DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };

function markSize(place, count) {
  return clamp((0.19 * Math.min(place.clientWidth, 800)) / Math.sqrt(count), 3.5, 13);
}

function goToMap() {
  document.querySelector(".map .plot").focus({ preventScroll: true });
  document.querySelector(".map").scrollIntoView({ block: "nearest" });
}

class FeederMap {
  constructor(place, map) {
    this.map = map;
    this.view = map.views[0];
    this.extent = [map.x, map.y].map((axis) => axis.reduce((a, b) => Math.max(a, b), 0));
    this.size = markSize(place, map.x.length);
    this.plot = new Plot(
      "The map. The arrows go to the next place, Enter opens it, and plus and minus zoom.",
      this.heightIn(place),
    );
    this.window = this.whole();
    this.ring = this.plot.element.appendChild(element("div", { class: "ring", hidden: "" }));
    this.key = element("div");
    this.tabs = map.views.map((view) => button(view.label, () => this.choose(view)));
    const zoom = (factor) => this.zoom(factor);
    const reset = () => this.show(this.whole());
    const tabs = element(
      "div",
      { class: "buttons views", role: "group", "aria-label": "What the map shows" },
      this.tabs,
    );
    place.append(element("div", { class: "card-head" }, tabs, zoomButtons(zoom, reset)), this.plot.element, this.key);

    const arrows = Object.entries(DIRECTIONS).map(([key, direction]) => [key, () => this.walk(direction)]);
    this.plot.onKeys({
      ...Object.fromEntries(arrows),
      ...zoomKeys(zoom, reset),
      Enter: () => select(report.selected.key, { reveal: true }),
      Escape: () => this.plot.hideTip(),
    });
    document.addEventListener("selection", () => this.follow());
    this.drawn = this.choose(this.view).then((graph) => {
      this.placeRing();
      graph.on("plotly_afterplot", () => this.placeRing());
      this.plot.onHover((point) => this.describe(point.customdata));
      graph.on("plotly_click", ({ points: [point] }) => select(this.view.subjects[point.customdata], { reveal: true }));
      graph.on("plotly_doubleclick", reset);
      graph.on("plotly_relayout", (change) => {
        if ("width" in change) this.draw();
        else if (Object.keys(change).length) this.zoomTo([graph.layout.xaxis.range, graph.layout.yaxis.range]);
      });
    });
  }

  /** As tall as the feeder's shape asks, within what a screen holds. */
  heightIn(place) {
    const [width, height] = this.extent;
    const shape = this.map.is_schematic ? Math.sqrt(this.map.x.length) / 10 : height / (width || 1);
    return Math.round(clamp(shape * place.clientWidth, 280, Math.max(280, Math.min(560, 1.2 * place.clientWidth))));
  }

  whole() {
    return { centre: this.extent.map((size) => size / 2), share: 1 };
  }

  /** The ranges of x and y that are in view. A map keeps its shape, and a schematic fills the plot. */
  get ranges() {
    const margins = this.map.labels.length ? [64, 26] : [16, 16];
    const pixels = [this.plot.element.clientWidth, this.plot.height];
    const scales = this.extent.map((size, axis) => size / (pixels[axis] - 2 * margins[axis]));
    return this.window.centre.map((middle, axis) => {
      const half =
        (this.window.share * pixels[axis] * (this.map.is_schematic ? scales[axis] || 1 : Math.max(...scales))) / 2;
      return [middle - half, middle + half];
    });
  }

  /** A line or a transformer lies midway between its buses. */
  position({ buses }) {
    const { x, y, is_schematic } = this.map;
    const mean = (axis) => buses.reduce((sum, bus) => sum + axis[bus], 0) / buses.length;
    return [mean(x), is_schematic ? y[buses.reduce((a, b) => (x[a] > x[b] ? a : b))] : mean(y)];
  }

  isInView(position, ranges = this.ranges) {
    return ranges.every(([low, high], axis) => low <= position[axis] && position[axis] <= high);
  }

  choose(view) {
    this.view = view;
    this.positions = view.subjects.map((key) => this.position(report.subjects.get(key)));
    this.tabs.forEach((tab, k) => (tab.ariaPressed = this.map.views[k] === view));
    const classes = view.classes.map(({ label, colour }) => ({ label, colour, shape: "mark" }));
    const signs = `The square is the source${this.map.ties.length ? ", and an open switch is dotted" : ""}.`;
    const schematic = this.map.is_schematic ? "The model has too few coordinates, so this is a schematic." : "";
    const text = `${view.text} ${signs} ${schematic}`;
    this.key.replaceChildren(view.stops.length ? this.colourBar() : legend(classes), caption(text));
    return this.draw();
  }

  share(value) {
    const { stops } = this.view;
    return (value - stops[0].value) / (stops.at(-1).value - stops[0].value);
  }

  colourBar() {
    const at = (value) => `${100 * this.share(value)}%`;
    const gradient = this.view.stops.map(({ value, colour }) => `${colour} ${at(value)}`);
    const ticks = this.view.stops
      .filter((stop) => stop.label)
      .map(({ value, label, is_limit }) =>
        element("span", { class: is_limit && "limit", style: `left: ${at(value)}` }, label),
      );
    const colours = element("div", { class: "colours", style: `background: linear-gradient(to right, ${gradient})` });
    return element("div", { class: "scale" }, colours, ticks);
  }

  /** A schematic's wires turn a corner, as in a one-line diagram. */
  wires(links, line) {
    const { x, y, is_schematic } = this.map;
    const route = (ends) => {
      const [near, far] = [...ends].sort((a, b) => x[a] - x[b]);
      const corner = is_schematic ? [[x[near], y[far]]] : [];
      return [[x[near], y[near]], ...corner, [x[far], y[far]], null];
    };
    return scatter(links.flatMap(route), { mode: "lines", line });
  }

  /** A view lists its worst first, and plotly draws the last on top. */
  marks() {
    const { subjects, values, stops, classes, prominent } = this.view;
    const { ranges } = this;
    const inView = subjects.map((_, k) => k).filter((k) => this.isInView(this.positions[k], ranges));
    const shown = inView.slice(0, DRAWN).reverse();
    const size = Math.max(this.size, Math.min(markSize(this.plot.element, inView.length), 11));
    const colours = stops.length
      ? {
          color: shown.map((k) => values[k]),
          colorscale: stops.map(({ value, colour }) => [this.share(value), colour]),
          cmin: stops[0].value,
          cmax: stops.at(-1).value,
        }
      : { color: shown.map((k) => classes[values[k]].colour) };
    const outline = {
      color: shown.map((k) => (k < prominent ? "white" : translucent(INK, 0.35))),
      width: size > 5 ? 0.8 : 0.3,
    };
    return scatter(
      shown.map((k) => this.positions[k]),
      {
        mode: "markers",
        marker: { ...colours, size: shown.map((k) => size + 2.5 * (k < prominent)), line: outline, opacity: 1 },
        customdata: shown,
        hoverinfo: "none",
      },
    );
  }

  draw() {
    const { links, services, ties, source, is_schematic, labels } = this.map;
    this.area = report.selected.area;
    const area = new Set(this.area.length ? this.area : this.view.area);
    const inArea = [...links, ...services].filter((ends) => ends.some((bus) => area.has(bus)));
    const square = { symbol: "square-open", size: this.size + 10, color: INK, line: { width: 1.5 } };
    const traces = [
      this.wires(inArea, { color: "#d9c9f0", width: this.size + 8 }),
      this.wires(ties, { color: WIRE, width: 1, dash: "dot" }),
      this.wires(services, { color: SERVICE, width: 0.8 }),
      this.wires(links, { color: WIRE, width: 1.4 }),
      scatter([this.position({ buses: [source] })], { mode: "markers", marker: square }),
      scatter(
        labels.map((_, bus) => this.position({ buses: [bus] })),
        {
          mode: "markers+text",
          text: labels.map(literal),
          textposition: is_schematic ? "top right" : "top center",
          marker: { size: this.size, opacity: 0 },
        },
      ),
      this.marks(),
    ];
    return this.plot.draw(traces, {
      margin: { l: 0, r: 0, t: 0, b: 0 },
      xaxis: { visible: false, range: this.ranges[0] },
      yaxis: { visible: false, range: this.ranges[1] },
    });
  }

  show(window) {
    this.window = window.share < 1 ? window : this.whole();
    this.plot.hideTip();
    return this.draw();
  }

  /** About the selection, so that a search and a few presses reach any place without dragging. */
  zoom(factor) {
    const centre = report.selected.buses.length ? this.position(report.selected) : this.window.centre;
    return this.show({ centre, share: Math.max(this.window.share * factor, 1e-4) });
  }

  /** To the box that was dragged out. */
  zoomTo(box) {
    const shares = this.ranges.map(([low, high], axis) => (box[axis][1] - box[axis][0]) / (high - low));
    const centre = box.map(([low, high]) => (low + high) / 2);
    return this.show({ centre, share: this.window.share * Math.max(...shares.filter((share) => share < 0.999), 0.01) });
  }

  follow() {
    const position = report.selected.buses.length && this.position(report.selected);
    if (position && !this.isInView(position)) this.show({ ...this.window, centre: position });
    else if (this.area.length || report.selected.area.length) this.draw();
    else this.placeRing();
  }

  /** It is no trace, since plotly would draw every mark again to move it. */
  placeRing() {
    const position = report.selected.buses.length && this.position(report.selected);
    this.ring.hidden = !position || !this.isInView(position);
    if (this.ring.hidden) return;
    const [x, y] = this.pixels(position);
    Object.assign(this.ring.style, { left: `${x}px`, top: `${y}px` });
  }

  pixels(position, ranges = this.ranges) {
    const [x, y] = ranges.map(([low, high], axis) => (position[axis] - low) / (high - low));
    return [x * this.plot.element.clientWidth, (1 - y) * this.plot.height];
  }

  /** Selects the nearest mark that lies more ahead than aside. */
  walk([right, up]) {
    const [x, y] = this.pixels(
      this.position(report.selected.buses.length ? report.selected : { buses: [this.map.source] }),
    );
    const { ranges } = this;
    let [best, least] = [null, Infinity];
    this.positions.forEach((position, k) => {
      const [toX, toY] = this.pixels(position, ranges);
      const ahead = (toX - x) * right - (toY - y) * up;
      const aside = Math.abs((toX - x) * up + (toY - y) * right);
      if (ahead > 1e-6 && ahead + 2 * aside < least) [best, least] = [k, ahead + 2 * aside];
    });
    if (best === null) return;
    select(this.view.subjects[best]);
    const [toX, toY] = this.pixels(this.positions[best]);
    this.plot.showTip({ x: toX, y: toY }, this.describe(best));
  }

  describe(k) {
    const { subjects, values, classes, notes, unit } = this.view;
    const subject = report.subjects.get(subjects[k]);
    const value = classes.length ? classes[values[k]].label : `${formatted(values[k], this.view.format)} ${unit}`;
    return [
      element("small", {}, subject.kind),
      element("b", {}, subject.name),
      element("div", {}, value),
      ...(notes[k]?.split("; ") ?? []).map((note) => element("small", {}, note)),
    ];
  }
}

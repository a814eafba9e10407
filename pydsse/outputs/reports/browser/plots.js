// What all charts share: plotly's style, tips, legends, zoom buttons and touch.

/** plotly reads tags in its labels, and a user's name must stay text. */
function literal(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function template() {
  const axis = {
    gridcolor: FAINT,
    linecolor: RULE,
    zeroline: false,
    automargin: true,
    ticklabelstandoff: 4,
    title: { standoff: 8 },
  };
  const layout = {
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: MUTED },
    margin: { l: 8, r: 8, t: 6, b: 8 },
    paper_bgcolor: "#ffffff00",
    plot_bgcolor: "#ffffff00",
    showlegend: false,
    hovermode: "closest",
    xaxis: { ...axis, exponentformat: "power" },
    yaxis: { ...axis, exponentformat: "power" },
  };
  return { layout };
}

/** A plotly chart that follows its width, takes the focus, and shows a tip of ours. */
class Plot {
  constructor(label, height) {
    this.graph = element("div", { "aria-hidden": "true" });
    this.tip = element("div", { class: "tip", role: "status", hidden: "" });
    this.cursor = element("div", { class: "cursor", hidden: "" });
    const attributes = { class: "plot", tabindex: 0, role: "application", "aria-label": label };
    this.element = element("div", attributes, this.graph, this.cursor, this.tip);
    this.height = height;
    this.graph.style.height = `${height}px`;
    this.element.addEventListener("blur", () => this.hideTip());
    this.element.addEventListener("mouseleave", () => this.hideTip());
    // plotly never learns of a touch, so a swipe scrolls the page, and a tap arrives as a click.
    for (const type of ["touchstart", "touchmove", "touchend"]) {
      this.element.addEventListener(type, (event) => event.stopPropagation(), { capture: true, passive: true });
    }
    this.observer = new ResizeObserver(() => {
      const width = this.element.clientWidth;
      if (this.graph.layout && width && this.graph.layout.width !== width) Plotly.relayout(this.graph, { width });
    });
    this.observer.observe(this.element);
  }

  draw(data, layout) {
    const size = { width: this.element.clientWidth, height: this.height };
    const config = { displayModeBar: false, showTips: false, doubleClick: false, showAxisDragHandles: false };
    return Plotly.react(this.graph, data, { template: template(), ...size, ...layout }, config);
  }

  remove() {
    this.observer.disconnect();
    Plotly.purge(this.graph);
  }

  /** The area inside the axes, in pixels from the plot's corner. */
  get area() {
    const outer = this.element.getBoundingClientRect();
    const { left, top, width, height } = this.graph.querySelector(".nsewdrag").getBoundingClientRect();
    return { left: left - outer.left, top: top - outer.top, width, height };
  }

  /** Keys maps each key's name to what it does. */
  onKeys(keys) {
    this.element.addEventListener("keydown", (event) => {
      if (event.ctrlKey || event.metaKey || event.altKey || !keys[event.key]) return;
      event.preventDefault();
      keys[event.key](event);
    });
  }

  /** Beside the point (x, y) if there is room, and else under `foot`. It never leaves the plot's width. */
  showTip({ x, y, foot = y + 14 }, ...lines) {
    this.tip.replaceChildren(...lines.flat().filter(Boolean));
    Object.assign(this.tip.style, { left: 0, top: 0 });
    this.tip.hidden = false;
    const { offsetWidth: width, offsetHeight: height } = this.tip;
    const room = this.element.clientWidth - width;
    const sides = width < room ? [x + 14, x - 14 - width] : []; // or else it would hide most of the plot
    const beside = sides.find((left) => 0 <= left && left <= room);
    const top = beside === undefined ? foot : clamp(y - height / 2, 0, this.height - height);
    Object.assign(this.tip.style, { left: `${beside ?? clamp(x - width / 2, 0, room)}px`, top: `${top}px` });
  }

  /** Shows describe(point) for the marker under the pointer. */
  onHover(describe) {
    this.graph.on("plotly_hover", ({ points: [point] }) => {
      const { x0, x1, y0, y1 } = point.bbox;
      this.showTip({ x: (x0 + x1) / 2, y: (y0 + y1) / 2 }, describe(point));
    });
    this.graph.on("plotly_unhover", () => this.hideTip());
  }

  hideTip() {
    this.tip.hidden = true;
    this.cursor.hidden = true;
  }
}

/** Entries have a label, a colour and a shape. One that has `toggle` is a button, which calls it with true to show. */
function legend(entries) {
  const item = ({ label, colour, shape, toggle }) => {
    if (!toggle) return element("span", {}, swatch(colour, shape), label);
    const click = ({ currentTarget }) => {
      const shown = currentTarget.ariaPressed !== "true";
      currentTarget.ariaPressed = shown;
      toggle(shown);
    };
    return button([swatch(colour, shape), label], click, { "aria-pressed": "true" });
  };
  return element("div", { class: "legend" }, entries.map(item));
}

/** `zoom` takes the factor by which the view grows. */
function zoomButtons(zoom, reset) {
  return element(
    "div",
    { class: "buttons zoom", role: "group", "aria-label": "Zoom" },
    button("+", () => zoom(0.5), { "aria-label": "Zoom in", title: "Zoom in" }),
    button("−", () => zoom(2), { "aria-label": "Zoom out", title: "Zoom out" }),
    button("All", reset, { "aria-label": "Show all", title: "Show all" }),
  );
}

function zoomKeys(zoom, reset) {
  return { "+": () => zoom(0.5), "=": () => zoom(0.5), "-": () => zoom(2), 0: reset };
}

/** A `Figure` of contents.py: plotly's own traces, with our legend and tips. */
async function drawFigure(place, { title, text, traces, layout, height, x_format, y_format }) {
  const plot = new Plot(`${title}. The left and right arrows read its points.`, height);
  const draw = () => plot.draw(traces, structuredClone(layout));
  const named = [...new Map(traces.filter((trace) => trace.name).map((trace) => [trace.name, trace])).values()];
  const entries = named.map(({ name, mode, line, marker }) => ({
    label: name,
    colour: (line ?? marker).color,
    shape: mode === "markers" ? "dots" : line.dash ? "dashes" : "line",
    toggle(visible) {
      const own = traces.flatMap((trace, index) => (trace.name === name ? [index] : []));
      Plotly.restyle(plot.graph, { visible }, own);
    },
  }));
  const reset = element("div", { class: "buttons zoom" }, button("All", draw, { "aria-label": "Show all" }));
  place.append(element("div", { class: "card-head" }, element("h3", {}, title), reset), legend(entries), plot.element);
  if (text) place.append(caption(text));
  for (const trace of traces) trace.hoverinfo ??= "none";
  await draw();

  plot.onHover(({ data, x, y, pointIndex }) => [
    element("b", {}, data.text?.[pointIndex] ?? data.name),
    data.text && element("div", {}, data.name),
    element("div", {}, `${layout.yaxis.title.text}: ${formatted(y, y_format)}`),
    element("div", {}, `${layout.xaxis.title.text}: ${formatted(x, x_format)}`),
  ]);
  const open = (key) => report.subjects.has(key) && select(key, { reveal: true });
  plot.graph.on("plotly_click", ({ points: [point] }) => open(point.customdata));
  plot.graph.on("plotly_doubleclick", draw);

  const points = traces
    .flatMap((trace, curveNumber) =>
      trace.hoverinfo === "skip" ? [] : trace.x.map((x, pointNumber) => ({ x, curveNumber, pointNumber })),
    )
    .sort((a, b) => a.x - b.x);
  let at = -1;
  const move = (by) => {
    at = clamp(at + by, 0, points.length - 1);
    if (points.length) Plotly.Fx.hover(plot.graph, [points[at]]);
    const [point] = plot.graph._hoverdata ?? [];
    if (point) plot.graph.emit("plotly_hover", { points: [point] });
  };
  plot.onKeys({
    ArrowLeft: () => move(-1),
    ArrowRight: () => move(1),
    Enter: () => at >= 0 && open(traces[points[at].curveNumber].customdata?.[points[at].pointNumber]),
    Escape: () => plot.hideTip(),
  });
}

// Turns envelopes into plotly's traces. No line crosses a span with no value, or a stretch with no rows.

function scatter(points, style) {
  return { x: points.map((point) => point?.[0]), y: points.map((point) => point?.[1]), hoverinfo: "skip", ...style };
}

function spansOf([first, stop]) {
  return Array.from({ length: stop - first }, (_, k) => first + k);
}

/** A single step is a point, and a span of several is a level that lasts as long. */
function outline(run, value, asLevels = report.time.isThinned || run[1] - run[0] === 1) {
  const { left, middle, right } = report.time.text;
  const sides = asLevels ? [left, right] : [middle];
  return spansOf(run).flatMap((span) => sides.map((side) => [side[span], value(span)]));
}

function between(runs, low, high, style) {
  const points = runs.flatMap((run) => {
    const lower = outline(run, low);
    return [...lower, ...outline(run, high).reverse(), lower[0], null];
  });
  return scatter(points, { mode: "lines", fill: "toself", ...style });
}

function bandTraces({ low, high, band, colour }) {
  if (!band) return [];
  const runs = report.time.runs((span) => !isNaN(low[span] + band[span]));
  const style = { fillcolor: translucent(colour, 0.18), line: { width: 0 } };
  return [
    between(
      runs,
      (span) => low[span] - band[span],
      (span) => high[span] + band[span],
      style,
    ),
  ];
}

function estimateTraces({ low, high, colour }) {
  const runs = report.time.runs((span) => !isNaN(low[span]));
  if (report.time.isThinned) {
    const style = { fillcolor: translucent(colour, 0.55), line: { color: colour, width: 0.8 } };
    return [
      between(
        runs,
        (span) => low[span],
        (span) => high[span],
        style,
      ),
    ];
  }
  const points = runs.flatMap((run) => [...outline(run, (span) => low[span]), null]);
  return [scatter(points, { mode: "lines", line: { color: colour, width: 1.5 } })];
}

/** Snapshots are dots, and a mean lasts for its interval. What lies off the axis is an arrow at its edge. */
function readingTraces({ low, high, colour, style, mean_ms }, [bottom, top], spansInView) {
  const { time } = report;
  const dots = [];
  const levels = [];
  for (let span = 0; span < time.count; span++) {
    if (isNaN(low[span])) continue;
    const isLevel = mean_ms > time.right[span] - time.left[span] && style === "readings";
    for (const value of new Set([low[span], high[span]])) {
      if (isLevel && bottom <= value && value <= top)
        levels.push(...outline([span, span + 1], () => value, true), null);
      else dots.push([time.text.middle[span], value]);
    }
  }
  const isSuspect = style === "suspects";
  const size = isSuspect ? 6 : clamp(40 / Math.sqrt(spansInView), 2, 5);
  const arrow = ([, value]) => (value < bottom ? "triangle-down" : value > top ? "triangle-up" : null);
  const marker = {
    color: colour,
    symbol: dots.map((dot) => arrow(dot) ?? (isSuspect ? "x" : "circle")),
    size: dots.map((dot) => (arrow(dot) ? 7 : size)),
    line: { width: 0 },
    opacity: 0.9,
  };
  const inset = 0.02 * (top - bottom);
  const pinned = dots.map((dot) => (arrow(dot) ? [dot[0], clamp(dot[1], bottom + inset, top - inset)] : dot));
  return [
    scatter(levels, { mode: "lines", line: { color: colour, width: 1.8 } }),
    scatter(pinned, { mode: "markers", marker }),
  ];
}

/** Shades stretches of time, given as pairs of texts, from a height between 0 and 1 to the top. */
function shade(stretches, fillcolor, from = 0) {
  const corners = ([left, right]) => [[left, from], [left, 1], [right, 1], [right, from], [left, from], null];
  const line = { width: from ? 1.5 : 0, color: fillcolor }; // so that one step in a year still shows
  return scatter(stretches.flatMap(corners), { mode: "lines", fill: "toself", fillcolor, line, yaxis: "y2" });
}

/** A strip along the top where any step of a span has the flag, and a wash where all have. */
function flagTraces({ colour, any, all }) {
  const { left, right } = report.time.text;
  const stretches = (passes) => report.time.runs(passes).map(([first, stop]) => [left[first], right[stop - 1]]);
  return [shade(stretches(all), translucent(colour, 0.16)), shade(stretches(any), colour, 0.985)];
}

// The panel that shows the selected subject: its charts, its row of each table, and its neighbours.

const NEIGHBOURS = 8; // of one kind, until more are asked for

class Inspector {
  constructor(place) {
    this.place = place;
    this.charts = [];
    this.tables = report.sections.flatMap((section) => section.blocks).filter((block) => block.type === "table");
    document.addEventListener("selection", ({ detail }) => this.show(report.selected, detail.reveal));
  }

  show(subject, reveal) {
    for (const chart of this.charts) chart.plot.remove();
    const locate = subject.buses.length > 0 && button("Show on the map", goToMap, { class: "link" });
    const charts = element("div");
    const parts = [
      element("div", { class: "card-head" }, element("span", { class: "kind" }, subject.kind), locate),
      element("h2", {}, subject.name),
      subject.kind !== "bus" &&
        subject.aliases.length > 0 &&
        element("p", {}, `Metered as ${subject.aliases.join(", ")}`),
      subject.text && element("p", {}, subject.text),
      charts,
      this.figures(subject),
      this.neighbours(subject),
    ];
    this.place.replaceChildren(...parts.filter(Boolean));
    this.place.scrollTop = 0;
    this.charts = [];
    for (const chart of subject.charts) new TimeChart(charts, chart, this.charts, subject.window);
    this.drawn = Promise.all(this.charts.map((chart) => chart.drawn));
    if (!reveal) return;
    this.place.focus({ preventScroll: true });
    const isBeside = getComputedStyle(this.place).position === "sticky";
    this.place.scrollIntoView({ block: isBeside ? "nearest" : "start" });
  }

  figures({ key, name }) {
    const items = this.tables.flatMap(({ subjects, columns }) => {
      const row = subjects.indexOf(key);
      if (row < 0) return [];
      return columns.flatMap((column) => {
        const text = !DRAWINGS[column.format.style] && formatted(column.values[row], column.format);
        if (!text || (column === columns[0] && name.includes(text))) return [];
        return element(
          "div",
          { class: text.length > LONG_TEXT && "wide" },
          element("dt", {}, column.heading),
          element("dd", { class: column.tones[row] }, text),
        );
      });
    });
    return items.length > 0 && element("dl", {}, items);
  }

  /** Those that it names, those that name it, and for a bus all that is there. */
  neighbours(subject) {
    const isAt = (other, bus) => bus.kind === "bus" && other.kind !== "bus" && other.buses.includes(bus.buses[0]);
    const named = new Set(subject.related);
    const byKind = new Map();
    for (const other of report.subjects.values()) {
      if (named.has(other.key) || other.related.includes(subject.key) || isAt(other, subject) || isAt(subject, other)) {
        if (!byKind.has(other.kind)) byKind.set(other.kind, []);
        byKind.get(other.kind).push(other.key);
      }
    }
    const groups = [...byKind].map(([kind, keys]) => {
      const links = keys.map((key) => linkTo(key));
      const more = button(`${decimal(links.length - NEIGHBOURS)} more`, () => {
        more.replaceWith(...links.slice(NEIGHBOURS));
        links[NEIGHBOURS].focus();
      });
      return element(
        "div",
        {},
        element("span", {}, kind),
        links.slice(0, NEIGHBOURS),
        links.length > NEIGHBOURS && more,
      );
    });
    return groups.length > 0 && element("div", { class: "related" }, element("h3", {}, "Related"), groups);
  }
}

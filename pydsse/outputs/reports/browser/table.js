// A `Table` of contents.py. It holds every row, sorts them all, and shows a page of them.

const PAGE_ROWS = innerWidth < 600 ? 5 : 10; // a phone shows each row as a list
const LONG_TEXT = 24; // characters, from which a figure gets a line of its own in a list
const EVENT = "#7b4fc0";
const collator = new Intl.Collator("en", { numeric: true });

/** A bar as long as the whole run. Each stretch is a start, an end and a colour. */
function strip(label, ground, stretches) {
  const [width, [start, end]] = [300, report.time.whole];
  const canvas = element("canvas", {
    class: "strip",
    width,
    height: 1,
    role: "img",
    "aria-label": label,
    style: `background: ${ground}`,
  });
  const context = canvas.getContext("2d");
  for (const [from, to, colour] of stretches) {
    const [left, right] = [from, to].map((time) => (width * (time - start)) / (end - start));
    context.fillStyle = colour;
    context.fillRect(Math.min(Math.floor(left), width - 3), 0, Math.max(3, Math.ceil(right) - Math.floor(left)), 1);
  }
  return canvas;
}

/** The formats that are drawn rather than written. */
const DRAWINGS = {
  stretch: ([from, to]) => strip("Its place in the whole run", FAINT, [[from, to, EVENT]]),
  strip(channel) {
    const { left, right, breaks } = report.time;
    const missing = envelope("missing", channel);
    const suspects = envelope("suspects", channel);
    const where = (passes, colour) =>
      report.time.runs(passes).map(([first, stop]) => [left[first], right[stop - 1], colour]);
    return strip("Gaps and suspects over time", "#d5e6dc", [
      ...where((span) => missing.high[span], "#a3b0b2"),
      ...where((span) => missing.low[span], MUTED),
      ...[...breaks].map((span) => [right[span - 1], left[span], MUTED]),
      ...where((span) => !isNaN(suspects.low[span]), ALARM),
    ]);
  },
};

class SortedTable {
  constructor(place, table) {
    this.place = place;
    this.table = table;
    this.order = table.columns[0].values.map((_, row) => row);
    this.first = 0;
    this.columns = table.columns.filter((column) => column.is_listed);
    this.headings = this.columns.map((column) => {
      const label = DRAWINGS[column.format.style] ? column.heading : button(column.heading, () => this.sort(column));
      return element("th", { scope: "col", class: column.format.style === "text" && "text" }, label);
    });
    this.grid = element("table", { "aria-label": table.title }, element("thead", {}, element("tr", {}, this.headings)));
    this.count = element("p", { class: "caption", role: "status" });
    this.back = button("‹", () => this.turn(-1), { "aria-label": "Previous rows" });
    this.next = button("›", () => this.turn(1), { "aria-label": "Next rows" });
    const turns = this.order.length > PAGE_ROWS && element("div", { class: "buttons" }, this.back, this.next);
    const parts = [
      element("h3", {}, table.title),
      caption(table.text),
      this.grid,
      element("div", { class: "pager" }, this.count, turns),
    ];
    place.append(...parts.filter(Boolean));
    this.draw();
    document.addEventListener("selection", () => this.markSelection());
    addEventListener("resize", () => this.fit());
  }

  /** Figures start from the largest and text from A. Empty cells stay last. */
  sort(column) {
    const heading = this.headings[this.columns.indexOf(column)];
    const isText = ["text", "time"].includes(column.format.style);
    const ascending = heading.ariaSort ? heading.ariaSort === "descending" : isText;
    for (const each of this.headings) each.ariaSort = null;
    heading.ariaSort = ascending ? "ascending" : "descending";
    const isEmpty = (value) => value == null || value === "";
    this.order.sort((first, second) => {
      const [a, b] = [column.values[first], column.values[second]];
      if (isEmpty(a) || isEmpty(b)) return isEmpty(a) - isEmpty(b);
      return (ascending ? 1 : -1) * (isText ? collator.compare(a, b) : a - b);
    });
    this.first = 0;
    this.draw();
  }

  turn(by) {
    this.first += by * PAGE_ROWS;
    this.draw();
    const [pressed, other] = by > 0 ? [this.next, this.back] : [this.back, this.next];
    if (pressed.disabled) other.focus();
  }

  row(row) {
    const key = this.table.subjects[row];
    const isLinked = report.subjects.has(key);
    const cells = this.columns.map((column, k) => {
      const drawing = DRAWINGS[column.format.style];
      const content = drawing ? drawing(column.values[row]) : formatted(column.values[row], column.format);
      const kinds = [
        column.format.style === "text" && "text",
        (drawing || content.length > LONG_TEXT) && "wide",
        column.tones[row],
      ];
      const attributes = { class: kinds.filter(Boolean).join(" "), "data-heading": column.heading };
      return element("td", attributes, isLinked && k === 0 ? linkTo(key, content) : content);
    });
    const text = this.table.notes[row];
    const note = text && element("tr", { class: "note" }, element("td", { colspan: cells.length }, text));
    return element("tbody", isLinked ? { class: "linked", "data-subject": key } : {}, element("tr", {}, cells), note);
  }

  draw() {
    const total = this.order.length;
    const rows = this.order.slice(this.first, this.first + PAGE_ROWS);
    for (const body of [...this.grid.tBodies]) body.remove();
    this.grid.append(...rows.map((row) => this.row(row)));
    const shown =
      total > PAGE_ROWS
        ? `Rows ${decimal(this.first + 1)} to ${decimal(this.first + rows.length)} of ${decimal(total)}.`
        : "";
    const rest = this.table.rest.split("`").map((part, k) => (k % 2 ? element("code", {}, part) : part));
    this.count.replaceChildren(shown, " ", ...rest);
    this.back.disabled = this.first === 0;
    this.next.disabled = this.first + PAGE_ROWS >= total;
    this.markSelection();
    this.fit();
  }

  markSelection() {
    for (const row of this.grid.querySelectorAll(".linked")) {
      row.ariaCurrent = row.dataset.subject === report.selected.key ? "true" : null;
    }
  }

  /** A table that is too wide first breaks its names anywhere, and then becomes a list. */
  fit() {
    this.place.classList.remove("tight", "stacked");
    for (const remedy of ["tight", "stacked"]) {
      if (this.grid.offsetWidth > this.count.parentElement.offsetWidth) this.place.classList.add(remedy);
    }
  }
}

// The spans of time that all charts share. Times are milliseconds on the readings' own wall clock.

function isoTime(time) {
  return new Date(time).toISOString().slice(0, -1).replace("T", " ");
}

/** From the text that plotly gives for the end of a date axis. */
function timeOf(text) {
  const [day, clock = "00"] = text.split(" ");
  return Date.parse(`${day}T${clock.includes(":") ? clock : `${clock}:00`}Z`);
}

function duration(milliseconds) {
  const units = { h: 3600000, min: 60000, s: 1000, ms: 1 };
  const unit = Object.keys(units).find((name) => milliseconds % units[name] === 0) ?? "ms";
  return `${milliseconds / units[unit]} ${unit}`;
}

class Timeline {
  constructor({ first, last, steps, step, zones, breaks, flags }) {
    Object.assign(this, { first, last, steps, step, zones, flags });
    this.count = first.length;
    this.breaks = new Set(breaks); // spans that come after a stretch with no rows
    this.isThinned = steps.some((count) => count > 1);
    this.left = first.map((time) => time - step / 2);
    this.right = last.map((time) => time + step / 2);
    this.middle = first.map((time, span) => (time + last[span]) / 2);
    this.whole = [Math.min(...this.left), Math.max(...this.right)];
    this.text = { left: this.left.map(isoTime), middle: this.middle.map(isoTime), right: this.right.map(isoTime) };
    const areMultiples = (unit) => [...first, ...last].every((time) => time % unit === 0);
    this.stampLength = areMultiples(60000) ? 16 : areMultiples(1000) ? 19 : 23;
  }

  /** The stretches [first, stop) of adjoining spans that pass a test. */
  runs(passes) {
    const runs = [];
    for (let span = 0; span < this.count; span++) {
      if (!passes(span)) continue;
      if (runs.at(-1)?.[1] === span && !this.breaks.has(span)) runs.at(-1)[1]++;
      else runs.push([span, span + 1]);
    }
    return runs;
  }

  nearest(time) {
    const distance = (span) => Math.max(this.left[span] - time, time - this.right[span]);
    let best = 0;
    for (let span = 1; span < this.count; span++) if (distance(span) < distance(best)) best = span;
    return best;
  }

  /** The span that ends the stretch with no rows in which a time lies, if it does. */
  breakAt(time) {
    return [...this.breaks].find((span) => this.right[span - 1] < time && time < this.left[span]);
  }

  stamp(time) {
    return isoTime(time).slice(0, this.stampLength);
  }

  describe(span) {
    const [from, to] = [this.stamp(this.first[span]), this.stamp(this.last[span])];
    const zone = this.zones?.[span] ?? "";
    if (this.steps[span] === 1) return from + zone;
    const end = from.slice(0, 10) === to.slice(0, 10) ? to.slice(11) : to;
    return `${from} to ${end}${zone} (${decimal(this.steps[span])} steps)`;
  }

  describeBreak(span) {
    return `No rows between ${this.stamp(this.last[span - 1])} and ${this.stamp(this.first[span])}`;
  }
}

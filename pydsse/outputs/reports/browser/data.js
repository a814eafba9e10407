// Reads what packing.py wrote, and keeps track of the selected subject.

const report = { subjects: new Map(), selected: null };

async function inflated(id) {
  const text = atob(document.getElementById(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let k = 0; k < text.length; k++) bytes[k] = text.charCodeAt(k);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate")));
}

async function load() {
  const { subjects, ...contents } = await (await inflated("contents")).json();
  const { layout, bytes } = await unpacked(await inflated("series"));
  Object.assign(report, contents, layout, { bytes });
  for (const subject of subjects) {
    subject.key = `${subject.kind}:${subject.name}`;
    report.subjects.set(subject.key, subject);
  }
}

async function unpacked(response) {
  const whole = new Uint8Array(await response.arrayBuffer());
  const end = whole.indexOf(0);
  return { layout: JSON.parse(new TextDecoder().decode(whole.subarray(0, end))), bytes: whole.subarray(end + 1) };
}

/** One column of one layer of an envelope, by span, with NaN for no value. Null if there is no such layer. */
function layer(name, part, column) {
  const { layers, resolution } = report.envelopes[name];
  if (!layers[part]) return null;
  const { offset, planes } = layers[part];
  const spans = report.timeline.first.length;
  const values = new Float64Array(spans);
  let level = 0;
  for (let span = 0; span < spans; span++) {
    let code = 0;
    for (let plane = planes - 1; plane >= 0; plane--) {
      code = 256 * code + report.bytes[offset + (plane * spans + span) * resolution.length + column];
    }
    if (code) level += code % 2 ? (code - 1) / 2 : -code / 2;
    values[span] = code ? level * resolution[column] : NaN;
  }
  return values;
}

/** The lowest and highest value in each span, the band's half-width and the outages, in units of 1 / scale. */
function envelope(name, column, scale = 1) {
  const scaled = (part) => layer(name, part, column)?.map((value) => value * scale);
  const low = scaled("low");
  return {
    low,
    high: scaled("high") ?? low,
    band: scaled("band"),
    dead: layer(name, "dead", column),
    resolution: report.envelopes[name].resolution[column] * scale,
  };
}

function addressOf(key) {
  return `#${encodeURIComponent(key).replaceAll("%3A", ":")}`;
}

function linkTo(key, label = report.subjects.get(key).name) {
  return element("a", { href: addressOf(key), "data-subject": key }, label);
}

/** Tells the map, the tables and the inspector. `reveal` also brings the inspector into view, with the focus. */
function select(key, { reveal = false, remember = true } = {}) {
  if (remember && location.hash !== addressOf(key)) history.pushState(null, "", addressOf(key));
  report.selected = report.subjects.get(key);
  document.dispatchEvent(new CustomEvent("selection", { detail: { reveal } }));
}

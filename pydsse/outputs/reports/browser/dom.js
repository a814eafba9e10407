// Makes elements and words. Strings always become text nodes, so a user's name is never markup.

const STYLE = getComputedStyle(document.documentElement);
const [INK, MUTED, RULE, FAINT, ACCENT, ALARM] = ["ink", "muted", "rule", "faint", "accent", "alarm"].map((name) =>
  STYLE.getPropertyValue(`--${name}`).trim(),
);

/** An attribute that is a function is a listener. Attributes and children that are false or null are left out. */
function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") made.addEventListener(name, value);
    else if (value !== false && value != null) made.setAttribute(name, value);
  }
  made.append(...children.flat().filter(Boolean));
  return made;
}

function button(label, click, attributes = {}) {
  return element("button", { type: "button", click, ...attributes }, label);
}

function swatch(colour, shape = "line") {
  return element("i", { class: `swatch ${shape}`, style: `--colour: ${colour}` });
}

function caption(text) {
  return text && element("p", { class: "caption" }, text);
}

function translucent(colour, opacity) {
  return (
    colour +
    Math.round(255 * opacity)
      .toString(16)
      .padStart(2, "0")
  );
}

function clamp(value, low, high) {
  return Math.min(Math.max(value, low), high);
}

function decimal(value, digits = 0) {
  const options = { minimumFractionDigits: digits, maximumFractionDigits: digits, signDisplay: "negative" };
  return value.toLocaleString("en-US", options).replace("-", "−");
}

/** A value in one of the formats that `Format` in contents.py describes. */
function formatted(value, { style, digits }) {
  if (value == null || value === "") return "";
  if (style === "number") return decimal(value, digits);
  if (style === "percent") return `${decimal(100 * value, digits)}%`;
  if (style === "chance") return value > 0.99 ? ">99%" : value < 0.01 ? "<1%" : `${decimal(100 * value)}%`;
  if (style === "significant" && value && Math.abs(value) < 0.01) return value.toExponential(2);
  if (style === "significant") return value.toLocaleString("en-US", { maximumSignificantDigits: digits });
  return String(value);
}

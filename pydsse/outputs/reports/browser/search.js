// The box that finds any subject by a part of its name.

const MATCHES = 12;

/** Whole names come first, with or without a prefix such as "load.", then names that begin so, then the rest. */
function matching(query) {
  const words = query.toLowerCase().split(/\s+/);
  const whole = words.join(" ");
  const found = [];
  for (const subject of report.subjects.values()) {
    const [name, ...aliases] = [subject.name, ...subject.aliases].map((each) => each.toLowerCase());
    const text = [subject.kind, name, ...aliases].join(" ");
    if (!words.every((word) => text.includes(word))) continue;
    const forms = [name, name.slice(name.indexOf(".") + 1)];
    const tests = [forms.includes(whole), aliases.includes(whole), forms.some((form) => form.startsWith(whole)), true];
    found.push({ subject, rank: tests.indexOf(true) });
  }
  return found.sort((a, b) => a.rank - b.rank).map(({ subject }) => subject);
}

function enableSearch(input, list) {
  let options = [];
  let active = 0;

  function activate(index) {
    active = (index + options.length) % options.length;
    options.forEach((option, k) => (option.ariaSelected = k === active));
    input.setAttribute("aria-activedescendant", options[active].id);
    options[active].scrollIntoView({ block: "nearest" });
  }

  function setOpen(isOpen) {
    list.hidden = !isOpen;
    input.ariaExpanded = isOpen;
    if (!isOpen) input.removeAttribute("aria-activedescendant");
  }

  function update() {
    const query = input.value.trim();
    const found = query ? matching(query) : [];
    options = found
      .slice(0, MATCHES)
      .map(({ key, name, kind }, k) =>
        element(
          "li",
          { id: `match-${k}`, role: "option", "data-subject": key },
          element("span", {}, name),
          element("small", {}, kind),
        ),
      );
    const rest = found.length - options.length;
    const remark = !found.length
      ? "Nothing has that name."
      : rest > 0 && `${decimal(rest)} more match. Type more of the name.`;
    list.replaceChildren(...options);
    if (remark) list.append(element("li", { role: "presentation" }, element("small", {}, remark)));
    setOpen(Boolean(query));
    if (options.length) activate(0);
  }

  input.addEventListener("input", update);
  input.addEventListener("focus", () => {
    input.select();
    update();
  });
  input.addEventListener("blur", () => setOpen(false));
  list.addEventListener("mousedown", (event) => event.preventDefault()); // the box keeps the focus until the click
  input.addEventListener("keydown", (event) => {
    if (event.key === "Escape") setOpen(false);
    if (list.hidden || !options.length) return;
    if (event.key === "ArrowDown") activate(active + 1);
    else if (event.key === "ArrowUp") activate(active - 1);
    else if (event.key === "Enter") options[active].click();
    else return;
    event.preventDefault();
  });
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === input) return;
    event.preventDefault();
    input.focus();
  });
}

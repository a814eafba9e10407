// Fills the page's sections.

const BLOCKS = {
  map: (place, block) => new FeederMap(place, block).drawn,
  table: (place, block) => new SortedTable(place, block),
  chart: (place, block) => new TimeChart(place, block).drawn,
  figure: drawFigure,
};

function subjectInAddress() {
  return [...report.subjects.keys()].find((key) => addressOf(key) === location.hash);
}

async function start() {
  await load();
  if (report.timeline) report.time = new Timeline(report.timeline);
  const drawn = [];
  if (report.subjects.size) {
    const inspector = new Inspector(document.getElementById("inspector"));
    select(subjectInAddress() ?? report.opening, { remember: false });
    drawn.push(inspector.drawn);
    enableSearch(document.getElementById("search"), document.getElementById("matches"));
    addEventListener("popstate", () => {
      const key = location.hash ? subjectInAddress() : report.opening;
      if (key) select(key, { remember: false });
    });
    document.addEventListener("click", (event) => {
      const key = event.target.closest("[data-subject]")?.dataset.subject;
      if (!key || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      select(key, { reveal: true });
    });
  }
  for (const { anchor, blocks } of report.sections) {
    const places = blocks.map((block) => element("div", { class: `card ${block.type}` }));
    document.querySelector(`#${anchor} .blocks`).append(...places);
    drawn.push(...blocks.map((block, k) => BLOCKS[block.type](places[k], block)));
    await new Promise((resume) => setTimeout(resume));
  }
  await Promise.all(drawn);
  document.body.dataset.drawn = "";
}

start().catch((error) => {
  const notice = "This browser could not draw the map and the charts. They need one of 2024 or later.";
  document.querySelector("header").append(element("p", { class: "notice" }, notice));
  throw error;
});

"""A report in Chromium, used as a reader uses it."""

from contextlib import contextmanager
from pathlib import Path

import pandas as pd

PATIENCE = 120_000  # milliseconds

# Whatever sticks out of the window or of its card, or has its text cut off.
_CUT_OFF = """() => [...document.querySelectorAll("main :is(.card, th, td, dd, h1, h2, .legend > *, .scale span, .buttons, .main-svg)")]
  .filter((each) => {
    const box = each.getBoundingClientRect();
    const card = (each.parentElement.closest(".card") ?? document.documentElement).getBoundingClientRect();
    const isClipped = each.matches("th, td, dd") && each.scrollWidth > each.clientWidth + 1;
    return box.width && (isClipped || box.left < card.left || box.right > Math.min(card.right, innerWidth));
  })
  .map((each) => each.outerHTML.slice(0, 200))"""


class Report:
    def __init__(self, page):
        self.page = page

    @property
    def selected(self):
        return self.page.inner_text("#inspector h2")

    def search(self, text):
        self.page.fill("#search", text)
        self.page.keyboard.press("Enter")

    def chart(self, number=0):
        return self.page.locator("#inspector .time-chart").nth(number)

    def tip_at(self, time, chart=None):
        """What hovering says at a time."""
        plot = (chart or self.chart()).locator(".plot")
        plot.scroll_into_view_if_needed()
        start, end = map(pd.Timestamp, plot.evaluate("plot => plot.firstChild.layout.xaxis.range"))
        box = plot.locator(".nsewdrag").first.bounding_box()
        x = box["x"] + box["width"] * ((pd.Timestamp(time) - start) / (end - start))
        self.page.mouse.move(round(x), box["y"] + box["height"] / 2)
        return plot.locator(".tip").inner_text()

    def plotted(self, within):
        """The traces and the layout that plotly was given."""
        return within.locator(".js-plotly-plot").evaluate("graph => [graph.data, graph.layout]")

    def table(self, title):
        return self.page.locator(".table", has=self.page.get_by_role("heading", name=title, exact=True))

    def rows(self, title):
        return self.table(title).evaluate(
            "card => [...card.querySelectorAll('tbody tr')].map(row => [...row.cells].map(cell => cell.textContent))"
        )

    def resize(self, width):
        self.page.set_viewport_size({"width": width, "height": 800})
        self.page.wait_for_function(
            "() => [...document.querySelectorAll('.plot')].every(plot => plot.querySelector('svg').clientWidth == plot.clientWidth)"
        )

    def cut_off(self):
        """At a phone's width, and then at a laptop's."""
        found = []
        for width in (390, 1280):
            self.resize(width)
            found += self.page.evaluate(_CUT_OFF)
            assert self.page.evaluate("document.documentElement.scrollWidth") <= width
        return found


@contextmanager
def opened(browser, path, fragment="", **options):
    """No script may fail, and nothing may be fetched."""
    context = browser.new_context(**{"viewport": {"width": 1280, "height": 800}, "offline": True, **options})
    context.set_default_timeout(PATIENCE)
    page, faults, address = context.new_page(), [], Path(path).resolve().as_uri()
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("request", lambda request: request.url.startswith(address) or faults.append(request.url))
    try:
        page.goto(address + fragment)
        page.wait_for_selector("body[data-drawn]")
        yield Report(page)
    finally:
        context.close()
        assert not faults

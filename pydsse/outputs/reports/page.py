"""A page of facts, a map, charts and tables, as one HTML file that needs no network."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import resources

import jinja2
import plotly.offline

from pydsse.outputs import summary_text
from pydsse.outputs.reports.abridging import abridged
from pydsse.outputs.reports.contents import Section, Subject
from pydsse.outputs.reports.packing import packed_contents, packed_series
from pydsse.outputs.reports.spans import Envelope, Flag, Spans

MOST_BYTES = 15_000_000
_CONTENTS_SHARE = 0.7  # of the room beside plotly, so that some is left for the time


@dataclass(frozen=True)
class Page:
    """Its heading reads "`title` of `feeder`". Facts that have a topic lead."""

    title: str
    feeder: str
    scope: str
    facts: Sequence[summary_text.Fact]
    sections: Sequence[Section]
    plain_tables: Sequence[summary_text.Table]  # for a viewer that runs no script
    notices: Sequence[str] = ()
    subjects: Sequence[Subject] = ()
    opening: str = ""  # the key of the subject that is open at first
    search_hint: str = ""
    spans: Spans | None = None
    envelopes: Mapping[str, Envelope] = field(default_factory=dict)
    flags: Sequence[Flag] = ()

    def html(self) -> str:
        """At most MOST_BYTES long. Time is thinned first, and only then are places left out."""
        library = plotly.offline.get_plotlyjs()
        page, rows = self, len(self.subjects)
        while len(contents := page._contents()) > _CONTENTS_SHARE * (MOST_BYTES - len(library)) and rows > 1:
            rows //= 2
            sections, subjects = abridged(self.sections, self.subjects, self.opening, rows)
            notice = (
                f"The feeder is too large for one page, which has the worst {rows:,} of each kind of place."
            )
            page = replace(self, sections=sections, subjects=subjects, notices=[*self.notices, notice])

        facts = sorted(self.facts, key=lambda fact: not fact.topic)
        leading = max(sum(bool(fact.topic) for fact in facts), 3) if facts[0].topic else len(facts)
        parts = {
            "page": page,
            "leading": facts[:leading],
            "further": facts[leading:],
            "anchors": [section.anchor for section in self.sections],
            "contents": contents,
            "plotly": library,
        }
        room = MOST_BYTES - len(_template().render(parts, series="").encode())
        return _template().render(parts, series=packed_series(self.spans, self.envelopes, self.flags, room))

    def _contents(self) -> str:
        return packed_contents(
            {"sections": self.sections, "subjects": self.subjects, "opening": self.opening}
        )


@cache
def _template() -> jinja2.Template:
    folder = resources.files("pydsse.outputs.reports") / "browser"

    def source(name: str) -> str:
        return (folder / name).read_text("utf-8")

    pages = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    pages.filters["unbracketed"] = lambda text: re.sub(r"^\((.*)\)$", r"\1", text)
    return pages.from_string(source("page.html"), globals={"source": source})

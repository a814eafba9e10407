"""A page of facts, a map, charts and tables, as one HTML file that needs no network."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import resources

import jinja2
import plotly.offline

from pydsse.outputs import summary_text
from pydsse.outputs.reports.contents import Section, Subject
from pydsse.outputs.reports.packing import packed_contents, packed_series
from pydsse.outputs.reports.spans import Envelope, Flag, Spans

MOST_BYTES = 15_000_000


@dataclass(frozen=True)
class Page:
    """Its heading reads "`title` of `feeder`". Facts that have a topic lead, and the subjects' panel follows the first section."""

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
        contents = {"sections": self.sections, "subjects": self.subjects, "opening": self.opening}
        leading = [fact for fact in self.facts if fact.topic] or self.facts
        parts = {
            "page": self,
            "leading": leading,
            "further": [fact for fact in self.facts if fact not in leading],
            "anchors": [section.anchor for section in self.sections],
            "contents": packed_contents(contents),
            "plotly": plotly.offline.get_plotlyjs(),
        }
        room = MOST_BYTES - len(_template().render(parts, series="").encode())
        return _template().render(parts, series=packed_series(self.spans, self.envelopes, self.flags, room))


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

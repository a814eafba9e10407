"""Leaves out the least troubled places of a feeder so large that their names alone would fill a page."""

from collections.abc import Sequence
from dataclasses import replace

from pydsse.outputs.reports.contents import Block, FeederMap, Section, Subject, Table, View, key


def abridged(
    sections: Sequence[Section], subjects: Sequence[Subject], opening: str, rows: int
) -> tuple[list[Section], list[Subject]]:
    """With the first `rows` of each table and of each view of the map, and the subjects that those lead to."""
    kept = {opening}

    def shorter_view(view: View) -> View:
        kept.update(view.subjects[:rows])
        return replace(
            view, subjects=view.subjects[:rows], values=view.values[:rows], notes=view.notes[:rows]
        )

    def shorter(block: Block) -> Block:
        if isinstance(block, FeederMap):
            return replace(block, views=[shorter_view(view) for view in block.views])
        if not isinstance(block, Table):
            return block
        kept.update(block.subjects[:rows])
        if (total := len(block.columns[0].values)) <= rows:
            return block
        return replace(
            block,
            columns=[
                replace(each, values=each.values[:rows], tones=each.tones[:rows]) for each in block.columns
            ],
            subjects=block.subjects[:rows],
            notes=block.notes[:rows],
            rest=f"The page has room for these of all {total:,}. {block.rest}",
        )

    sections = [replace(section, blocks=[shorter(block) for block in section.blocks]) for section in sections]
    return sections, [subject for subject in subjects if key(subject.kind, subject.name) in kept]

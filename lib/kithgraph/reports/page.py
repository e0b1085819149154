"""One HTML page that needs no other file, runs no script and escapes all text."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2


@dataclass(frozen=True)
class Chart:
    """An SVG image from `reports.charts`, with its caption."""

    svg: bytes
    caption: str

    @property
    def uri(self) -> str:
        return f"data:image/svg+xml;base64,{base64.b64encode(self.svg).decode()}"


class Percentage(float):
    """A fraction that is always formatted as a percentage."""

    def __format__(self, _format_spec: str) -> str:
        return f"{float(self):.2%}"


@dataclass(frozen=True)
class ReportTable:
    """A table. Numbers are formatted and right-aligned; anything else is shown as text."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    caption: str = ""
    is_half_width: bool = False
    """Whether the table is narrow enough to stand beside a chart."""


@dataclass(frozen=True)
class Section:
    heading: str
    text: str = ""
    items: Sequence[Chart | ReportTable] = ()


@dataclass(frozen=True)
class Report:
    title: str
    summary: str
    """The main result in one sentence, shown at the top of the page."""
    sections: Sequence[Section]

    def write(self, directory: Path) -> Path:
        """Write `report.html` into `directory`, and return its path."""
        templates = jinja2.Environment(
            loader=jinja2.PackageLoader("kithgraph.reports", "."),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
        )
        path = directory / "report.html"
        path.write_text(templates.get_template("page.html").render(report=self), encoding="utf-8")
        return path

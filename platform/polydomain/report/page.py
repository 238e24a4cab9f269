"""Rendering the report as one self-contained HTML page, without scripts or external resources."""

import base64
from dataclasses import dataclass
from functools import cached_property

from polydomain.report import charts
from polydomain.report.formatting import (
    JsonObject,
    format_compact,
    has_unverified_target,
    list_comparisons,
    list_target_notes,
    list_target_rates,
    rank_trials,
)

REPORT_FILE_NAME = "report.html"
_MAX_LISTED_TRIALS = 50


@dataclass(frozen=True)
class Report:
    """The page's inputs. A copy with other inputs reuses the figures, which are slow to draw."""

    name: str
    summary: JsonObject
    report_data: JsonObject
    figures: dict[str, bytes]
    """PNG images by name. They contain no ids."""

    @property
    def search_plots(self) -> dict[str, bytes]:
        """The figures that are also logged as files, by file name."""
        return {name: png for name, png in self.figures.items() if name.endswith(".png")}

    @cached_property
    def html(self) -> bytes:
        from jinja2 import Environment, PackageLoader, StrictUndefined

        environment = Environment(
            loader=PackageLoader("polydomain.report", "."),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.filters |= {
            "percent": _format_percent,
            "count": "{:,}".format,
            "brief": format_compact,
        }
        search, target = self.summary.get("search"), self.summary["target"]
        page = environment.get_template("page.html").render(
            name=self.name,
            summary=self.summary,
            report_data=self.report_data,
            has_unverified_target=has_unverified_target(self.summary),
            target_rates=list_target_rates(target) if target else {},
            target_notes=list_target_notes(target) if target else [],
            comparisons=list_comparisons(self.summary),
            search=search,
            trials=rank_trials(search)[:_MAX_LISTED_TRIALS] if search else [],
            figures={name: base64.b64encode(png).decode() for name, png in self.figures.items()},
            get_domain_colour=charts.get_domain_colour,
            source_colour=charts.SOURCE_COLOUR,
        )
        return page.encode(errors="replace")


def render_report(
    name: str, summary: JsonObject, report_data: JsonObject, curves: JsonObject
) -> Report:
    """Draws the figures and renders the page, so that any rendering error is raised here."""
    search = summary.get("search")
    figures = {
        "search-surface.png": search and charts.draw_search_surface(search),
        "search-history.png": search and charts.draw_search_history(search),
        "map": charts.draw_feature_map(report_data["map"]),
        "curves": charts.draw_training_curves(curves),
    }
    report = Report(name, summary, report_data, {key: png for key, png in figures.items() if png})
    _ = report.html
    return report


def _format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"

import html
import re

import polydomain
from polydomain.cli.summaries import show_discovery
from polydomain.driver import publishing
from polydomain.events import Notice
from polydomain.report.page import Report
from tests.report.browser import render_page, requires_browser
from tests.tuning.searches import (
    INLINE_SEARCH_OVERRIDES,
    SCRIPT,
    write_labelled_data,
    write_mixed_data,
)


def test_report_is_self_contained_with_all_sections_and_no_thumbnails(search_result):
    page = (search_result.model / "report.html").read_text()
    assert re.findall("<h2>(.*)</h2>", page) == [
        "Domains and their branches",
        "Feature projection",
        "Training curves",
        "Hyperparameter search",
        "Least certain predictions",
    ]
    assert all(
        domain["verdict"] in html.unescape(page) for domain in search_result.summary["domains"]
    )
    assert set(re.findall(r'(?:src|href)="(.{5})', page)) == {"data:"}
    assert page.count("data:image/png") == 4 and "image/jpeg" not in page


@requires_browser
def test_report_renders_without_errors_and_escapes_class_names(search_result, tmp_path):
    page = render_page((search_result.model / "report.html").as_uri(), tmp_path / "report.png")
    assert page.console_messages == []
    assert "<script" not in page.html and html.escape(SCRIPT, quote=False) in page.html
    assert "<title>model: polydomain report</title>" in page.html


def test_least_certain_predictions_have_the_smallest_margins_and_optional_thumbnails(tmp_path):
    settings = [*INLINE_SEARCH_OVERRIDES, *write_mixed_data(tmp_path), "report.thumbnails=true"]
    model = polydomain.train(*settings, "discovery.mode=off", output=tmp_path / "model").output
    page = (tmp_path / "model" / "report.html").read_text()
    listed_ids = re.findall(r'<img class="thumbnail"[^>]*> (\S+)</td>', page)
    margins = {}
    for row in polydomain.predict(
        model, tmp_path / "target.parquet", probabilities=True
    ).to_pylist():
        *_, second, first = sorted(v for k, v in row.items() if k.startswith("probability_"))
        margins[row["id"]] = first - second
    assert len(listed_ids) == 24 and "unverified" in page
    assert max(margins[name] for name in listed_ids) <= sorted(margins.values())[23] + 1e-3


def test_report_shows_the_summary_warnings_as_text(search_result):
    summary = search_result.summary | {"warnings": [f"Duplicate file {SCRIPT}"], "search": None}
    effects = [{"changed": None, "thumbnails": []}] * len(summary["domains"])
    page = Report("model", summary, {"effects": effects, "to_label": []}, {}).html.decode()
    assert f"Duplicate file {SCRIPT}" in html.unescape(page) and "<script" not in page


def test_summary_without_labelled_images_is_rendered_and_printed(search_result, capsys):
    domains = [
        domain | {"labelled": 0, "distance_from_source": None}
        for domain in search_result.summary["domains"]
    ]
    summary = search_result.summary | {"domains": domains, "holdout": None, "search": None}
    effects = [{"changed": None, "thumbnails": []}] * len(domains)
    page = Report("model", summary, {"effects": effects, "to_label": []}, {}).html.decode()
    assert "labelled source" not in page and "Held-out" not in page
    show_discovery(summary | {"overlap": {}})
    assert re.search(r"domain-0 +\d+ +0 +[\d.]+ +- ", capsys.readouterr().out)


def test_job_without_a_target_has_a_report(tmp_path):
    polydomain.train(
        *INLINE_SEARCH_OVERRIDES, *write_labelled_data(tmp_path), output=tmp_path / "model"
    )
    page = (tmp_path / "model" / "report.html").read_text()
    assert "Held-out source accuracy" in page and "Least certain" not in page


def test_model_is_published_when_report_rendering_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(publishing, "render_report", lambda *data: 1 / 0)
    events = []
    settings = [*INLINE_SEARCH_OVERRIDES, *write_labelled_data(tmp_path), "pretrain.steps=2"]
    result = polydomain.train(*settings, output=tmp_path / "model", on_event=events.append)
    assert result.summary["report"] is None and (tmp_path / "model" / "model.json").exists()
    assert any(isinstance(event, Notice) and "no report" in event.text for event in events)

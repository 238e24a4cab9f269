"""`polydomain demo`"""

from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from polydomain.api.explain import explain
from polydomain.api.train import train
from polydomain.config.loading import ConfigLike, load_config
from polydomain.driver.publishing import Result
from polydomain.events import EventCallback, Notice, ignore_event
from polydomain.synthetic import write_specimens

_PATCH_CONFIG = {
    "model.head": "patch",
    "pretrain": {"steps": 200, "batch_size": 16},
    "adapt": {"steps": 450, "batch_size": 16},
}
_POOLED_CONFIG = {"model.backbone": "small", "pretrain.batch_size": 64, "adapt.batch_size": 32}
"""For overrides that the patch head does not support. Neither head needs a download."""
_EXPLAINED_COUNT = 12


def demo(
    *config: ConfigLike,
    folder: str | PathLike[str] = "polydomain-demo",
    on_event: EventCallback = ignore_event,
    **sections: Any,
) -> Result:
    """Generate specimen ID cards in a new subdirectory of `folder`, train on them, and write the
    heatmaps of a few tampered ones."""
    run_directory = next(path for n in count(1) if not (path := Path(folder, f"run-{n}")).exists())
    base_config = {
        "data.positive_class": "tampered",
        "report.thumbnails": True,
        "output": run_directory / "model",
    }
    settings = load_config(base_config, *config, **sections)
    is_pooled = settings.model.head == "pooled" or settings.find_patch_head_conflict()
    on_event(Notice("The demo's data is synthetic: specimen ID cards of invented countries."))
    cards = write_specimens(run_directory / "data", seed=settings.seed)
    data_config = {"data": {"source": cards.source, "target": cards.target, "audit": cards.audit}}
    head_config = _POOLED_CONFIG if is_pooled else _PATCH_CONFIG
    result = train(base_config, data_config, head_config, *config, on_event=on_event, **sections)

    examples, heatmaps = run_directory / "data" / "tampered.parquet", run_directory / "heatmaps"
    tampered = pq.read_table(cards.audit, filters=[("label", "=", "tampered")])
    pq.write_table(tampered[:_EXPLAINED_COUNT], examples)
    explain(result.output, examples, heatmaps)
    on_event(Notice(f"Heatmaps of {_EXPLAINED_COUNT} tampered cards are in {heatmaps}."))
    return result

"""`polydomain check`"""

import uuid
from dataclasses import replace
from typing import Any

from polydomain import storage
from polydomain.config.loading import ConfigLike, load_config
from polydomain.driver.ingestion import (
    make_locations_absolute,
    rescan_with_domains,
    scan_all_locations,
)
from polydomain.driver.job_context import open_job, validate_names, validate_output
from polydomain.driver.planning import plan_job
from polydomain.driver.publishing import dump_config
from polydomain.driver.work_directory import get_work_root
from polydomain.events import EventCallback, ignore_event
from polydomain.tracking.run import check_tracking


def check(
    *config: ConfigLike, on_event: EventCallback = ignore_event, **sections: Any
) -> dict[str, Any]:
    """Validate the config, the data, storage, tracking and resources. It trains nothing."""
    settings = make_locations_absolute(load_config(*config, **sections))
    validate_names(settings)
    if settings.output:
        validate_output(settings)
        probe = f"{get_work_root(settings.output)}-{uuid.uuid4().hex}"
        storage.write_bytes(probe, b"")
        storage.remove_file(probe)
    catalogs = scan_all_locations(settings)
    tracking = check_tracking(settings.tracking)
    with open_job(settings, catalogs, on_event, publishes=False) as context:
        plan, engine = plan_job(context, embeds_classes=False), context.engine
    # Unlike training, this counts the images of each named domain.
    data = replace(
        plan.data,
        source=rescan_with_domains(plan.data.source, settings, labels=True),
        target=rescan_with_domains(plan.data.target, settings, labels=False),
    ).apply_spellings(plan.data.class_spellings)
    return replace(plan.findings, data=data).report | {
        "output": settings.output,
        "tracking": tracking,
        "resources": {"device": "gpu" if engine.gpu else "cpu", "workers": engine.max_workers},
        "config": dump_config(plan.job.config),
    }

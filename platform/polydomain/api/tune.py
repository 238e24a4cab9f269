"""`polydomain tune`"""

from typing import Any

from polydomain.config.loading import ConfigLike, load_config
from polydomain.driver.ingestion import (
    make_locations_absolute,
    scan_all_locations,
)
from polydomain.driver.job_context import open_job, validate_names, validate_output
from polydomain.driver.planning import plan_job
from polydomain.driver.publishing import Result
from polydomain.driver.search import list_variant_configs, search_and_publish
from polydomain.errors import PolydomainError
from polydomain.events import EventCallback, ignore_event


def tune(*config: ConfigLike, on_event: EventCallback = ignore_event, **sections: Any) -> Result:
    """Search D, M and the keys in `tune.search`, and publish the best model at `output`.

    The config is as for `train`. Calling it again after an interruption resumes the search.
    `summary["search"]` lists the trials.
    """
    settings = make_locations_absolute(load_config(*config, **sections))
    variant_configs = list_variant_configs(settings)
    validate_names(settings)
    if settings.data.is_zero_shot:
        raise PolydomainError("tune needs data.source. With class names alone, use train.")
    validate_output(settings)
    with open_job(settings, scan_all_locations(settings), on_event, publishes=True) as context:
        return search_and_publish(context, plan_job(context, is_search=True), variant_configs)

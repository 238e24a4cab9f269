import os

import pytest

from polydomain.config.loading import load_config
from polydomain.distributed.engine import open_ray_engine


@pytest.mark.exhaustive
def test_ray_data_maps_many_items_and_the_driver_maps_a_few():
    with open_ray_engine(load_config()) as engine:
        for count, is_in_driver in ((8, True), (9, False)):
            results = list(engine.map(lambda item: (item, os.getpid()), list(range(count))))
            assert [item for item, _ in results] == list(range(count))
            assert {pid == os.getpid() for _, pid in results} == {is_in_driver}

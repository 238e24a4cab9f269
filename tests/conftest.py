import os
from pathlib import Path

import pytest

# pytest runs two processes, whose OpenMP threads would otherwise compete for the same cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# No test reads real Google credentials or queries a cloud metadata server. google-auth stops at an
# explicit credentials file that is invalid, and tries no other source.
os.environ["GOOGLE_APPLICATION_CREDENTIALS"] = os.devnull
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.pop("STORAGE_EMULATOR_HOST", None)

# Downloaded weights stay visible after XDG_CACHE_HOME is redirected, and no test downloads any.
_USER_CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
os.environ.setdefault("HF_HOME", str(_USER_CACHE_DIRECTORY / "huggingface"))
os.environ["HF_HUB_OFFLINE"] = "1"

RAY_TEST_PATHS = ("tests/cluster/", "tests/distributed/", "tests/tuning/test_search_on_ray.py")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Group tests by file to share fixtures. All Ray tests share a group, so they run serially."""
    for item in items:
        file = item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group("ray" if file.startswith(RAY_TEST_PATHS) else file))


@pytest.fixture(scope="session", autouse=True)
def isolated_directories(tmp_path_factory):
    """Redirect the cache and the default MLflow store to a temporary directory."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(home / "cache"))
        patch.delenv("POLYDOMAIN_CACHE", raising=False)
        patch.setenv("XDG_DATA_HOME", str(home / "data"))
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        patch.delenv("RAY_ADDRESS", raising=False)
        yield


@pytest.fixture
def foundation_weights():
    """Skip the test unless `polydomain download` has cached the real SigLIP 2 and DINOv2."""
    from polydomain.models.backbones.towers import FOUNDATION_TOWERS

    for tower in FOUNDATION_TOWERS["siglip2+dinov2"]:
        if not all(file.get_cached_path() for file in tower.list_files()):
            pytest.skip(f"{tower.weights.repository} is not cached")


@pytest.fixture
def tiny_towers(tmp_path_factory, monkeypatch):
    """Replace SigLIP 2 and DINOv2 with tiny random models, in this process only."""
    from polydomain.models.backbones.towers import FOUNDATION_TOWERS
    from tests.tiny_towers import TOWERS, write_hub_cache

    write_hub_cache(directory := tmp_path_factory.mktemp("hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(directory))
    for name, towers in TOWERS.items():
        monkeypatch.setitem(FOUNDATION_TOWERS, name, towers)


@pytest.fixture(scope="session")
def trained_model(tmp_path_factory, isolated_directories):
    """A fully trained model with discovered domains. Copy its directory before modifying it."""
    from tests.quick_jobs import train_on_shapes

    return train_on_shapes(tmp_path_factory.mktemp("trained-model"))

"""Logging a model to MLflow, registering it, and resolving a model URI."""

import hashlib
import os
import re
import tempfile
import warnings
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlparse
from urllib.request import url2pathname

from polydomain import storage
from polydomain.config.schema import Tracking
from polydomain.data.cache import get_default_cache
from polydomain.errors import PolydomainError
from polydomain.tracking import pyfunc
from polydomain.tracking.artifacts import Artifacts
from polydomain.tracking.provenance import PACKAGE_DIRECTORY
from polydomain.tracking.store import (
    DISABLED_URI,
    connect,
    extend_timeout,
    resolve_tracking_uri,
    translate_errors,
)

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion

_MODEL_ARTIFACT_PATH = "model"
_DATA_DIRECTORY_NAME = "polydomain"
_DATA_PATH = f"data/{_DATA_DIRECTORY_NAME}"
_SERVING_REQUIREMENTS = (
    *("mlflow", "numpy", "pyarrow", "pydantic", "safetensors", "timm", "torch", "torchvision"),
    *("imagecodecs", "pi-heif", "pillow", "pypdfium2", "tifffile"),
)
_REGISTERED_MODEL_URI = re.compile(
    r"models:/(?P<name>[^/@]+)(@(?P<alias>[\w-]+)|/(?P<version>\d+|latest))"
)
_RUN_ARTIFACT_URI = re.compile(r"runs:/(?P<run_id>\w+)/(?P<path>.+)")
# These registries keep their own copy of a model, readable only with credentials that they issue.
_MANAGED_REGISTRY_PREFIXES = ("databricks", "uc:")


def log_model(client: "MlflowClient", run_id: str, artifacts: Artifacts) -> None:
    """The logged model bundles this package, so serving it needs only published libraries."""
    import mlflow.pyfunc

    # An input example would be a user's image, and validating it would load the model again.
    warnings.filterwarnings("ignore", ".*An input example was not provided")
    # A local version label, as in 2.9.0+cpu, names a build that PyPI does not have.
    names = [*_SERVING_REQUIREMENTS, *["peft"] * (artifacts.config.model.finetune == "lora")]
    names += ["opencv-python-headless"] * (artifacts.config.model.head == "patch")
    requirements = [f"{name}=={version(name).partition('+')[0]}" for name in names]
    with tempfile.TemporaryDirectory() as temporary_directory:
        empty_data_directory = Path(temporary_directory, _DATA_DIRECTORY_NAME)
        empty_data_directory.mkdir()
        staging_directory = Path(temporary_directory, _MODEL_ARTIFACT_PATH)
        mlflow.pyfunc.save_model(
            str(staging_directory),
            loader_module=pyfunc.__name__,
            data_path=str(empty_data_directory),
            code_paths=[str(PACKAGE_DIRECTORY)],
            signature=pyfunc.build_signature(),
            pip_requirements=requirements,
        )
        artifacts.write_model_files(str(staging_directory / _DATA_PATH))
        client.log_artifacts(run_id, str(staging_directory), _MODEL_ARTIFACT_PATH)


def register_model(client: "MlflowClient", run_id: str, name_and_alias: str) -> None:
    """Idempotent: a retry reuses the version that an earlier attempt created."""
    from mlflow.exceptions import MlflowException

    name, _, alias = name_and_alias.partition("@")
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):
            raise
    existing = [entry for entry in _list_versions(client, name) if entry.run_id == run_id]
    source = f"{client.get_run(run_id).info.artifact_uri}/{_MODEL_ARTIFACT_PATH}"
    model_version = existing[0] if existing else client.create_model_version(name, source, run_id)
    if alias:
        client.set_registered_model_alias(name, alias, model_version.version)


def is_model_uri(location: str) -> bool:
    return location.startswith(("models:/", "runs:/"))


def fetch_model(model_uri: str, settings: Tracking) -> str:
    """The model directory: its artifact location if that is readable, else a downloaded copy."""
    uri = resolve_tracking_uri(settings)
    if uri == DISABLED_URI:
        raise PolydomainError(f"{model_uri} needs an MLflow store, but tracking.uri is off.")
    registered = _REGISTERED_MODEL_URI.fullmatch(model_uri)
    if not (registered or _RUN_ARTIFACT_URI.fullmatch(model_uri)):
        raise PolydomainError(
            f"Invalid model URI {model_uri}. Expected models:/NAME@ALIAS, models:/NAME/VERSION, "
            "models:/NAME/latest or runs:/RUN/model."
        )
    with translate_errors(uri, f"get {model_uri} from"):
        client, source = connect(uri), model_uri
        if registered:
            name, number = registered["name"], _resolve_version(client, registered)
            source = client.get_model_version_download_uri(name, number)
            if str(client._registry_uri).startswith(_MANAGED_REGISTRY_PREFIXES):
                return _download(client, f"models:/{name}/{number}/{_DATA_PATH}", source, settings)
        if match := _RUN_ARTIFACT_URI.fullmatch(source):
            source = storage.join(client.get_run(match["run_id"]).info.artifact_uri, match["path"])
        location = storage.join(source, _DATA_PATH)
        return _get_direct_location(location) or _download(client, location, location, settings)


def _resolve_version(client: "MlflowClient", uri_match: re.Match[str]) -> str:
    name = uri_match["name"]
    if alias := uri_match["alias"]:
        return str(client.get_model_version_by_alias(name, alias).version)
    if uri_match["version"] != "latest":
        return uri_match["version"]
    if not (versions := _list_versions(client, name)):
        raise PolydomainError(f"the registry has no version of a model named {name!r}.")
    return str(max(int(entry.version) for entry in versions))


def _list_versions(client: "MlflowClient", name: str) -> list["ModelVersion"]:
    """Unity Catalog supports only this filter, and has no list of latest versions."""
    query = f"name = {name!r}"
    page = client.search_model_versions(query)
    versions = list(page)
    while page.token:
        page = client.search_model_versions(query, page_token=page.token)
        versions += page
    return versions


def _get_direct_location(artifact_uri: str) -> str | None:
    """`artifact_uri` as a location that `storage` reads, or None if only MLflow can read it."""
    parts = urlparse(artifact_uri)
    if parts.scheme in ("", "file"):
        return url2pathname(parts.path) if parts.scheme else artifact_uri
    endpoint = os.environ.get("MLFLOW_S3_ENDPOINT_URL")
    if parts.scheme == "s3" and endpoint not in (None, os.environ.get("AWS_ENDPOINT_URL")):
        return None
    return artifact_uri if storage.is_remote(artifact_uri) else None


def _download(client: "MlflowClient", artifact_uri: str, cache_key: str, settings: Tracking) -> str:
    """A logged model is immutable, so each `cache_key` is downloaded once."""
    from mlflow.artifacts import download_artifacts

    directory = Path(
        get_default_cache(), "models", hashlib.sha256(cache_key.encode()).hexdigest()[:32]
    )
    if not directory.exists():
        directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(dir=directory.parent) as staging_directory,
            extend_timeout(settings),
        ):
            downloaded_directory = download_artifacts(
                artifact_uri,
                dst_path=f"{staging_directory}/copy",
                tracking_uri=client.tracking_uri,
                registry_uri=client._registry_uri,
            )
            with suppress(OSError):  # A concurrent process completed the same download.
                Path(downloaded_directory).rename(directory)
    return str(directory)

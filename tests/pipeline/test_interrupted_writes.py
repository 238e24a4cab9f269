"""A kill or a full disk during a write leaves the previous file content intact."""

import signal
import sys

import pytest

import polydomain
from polydomain import storage
from polydomain.driver.output_directory import publish_model, validate_output_empty
from polydomain.errors import PolydomainError
from polydomain.models.serialization import MANIFEST, WEIGHTS, load_model
from polydomain.training.checkpoint import read_checkpoint
from tests.data.fake_servers import create_s3_bucket
from tests.processes import run_command
from tests.shapes import INLINE_OVERRIDES, write_shapes

# From the selected write on, RLIMIT_FSIZE limits files to 1,000 bytes. The kernel then either kills
# the process during that write, or fails the write as on a full disk.
FAULT_INJECTION_SCRIPT = """
import resource, signal, sys
from polydomain import cli, storage

name, skip_count, failure_mode, *overrides = sys.argv[1:]
write, matching_writes = storage.write_parts, []

def write_parts(location, parts):
    matching_writes.extend([location] * location.endswith(name))
    if len(matching_writes) > int(skip_count):
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if failure_mode == "kill" else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    write(location, parts)

storage.write_parts = write_parts
cli.main(["train", *overrides])
"""


@pytest.fixture(scope="module")
def overrides(tmp_path_factory):
    source = write_shapes(tmp_path_factory.mktemp("data") / "source.parquet", ["paper"], 60)
    short_run_overrides = ["pretrain.steps=110", "pretrain.batch_size=8", "discovery.mode=off"]
    return [
        *INLINE_OVERRIDES,
        *short_run_overrides,
        f"data.source={source}",
        "runtime.checkpoint_seconds=0",
    ]


@pytest.fixture(scope="module")
def reference_model(tmp_path_factory, overrides):
    return polydomain.train(
        *overrides, output=str(tmp_path_factory.mktemp("reference") / "m")
    ).output


def read_weights(model):
    return storage.read_bytes(f"{model}/{WEIGHTS}")


@pytest.mark.parametrize("failure_mode", ["kill", "full disk"])
@pytest.mark.parametrize(("file", "skip_count"), [("round.safetensors", 1), (WEIGHTS, 0)])
def test_the_last_checkpoint_survives_and_the_job_resumes(
    file, skip_count, failure_mode, overrides, reference_model, tmp_path
):
    model = tmp_path / "model"
    command = [
        sys.executable,
        "-c",
        FAULT_INJECTION_SCRIPT,
        file,
        skip_count,
        failure_mode,
        *overrides,
    ]
    status = -signal.SIGXFSZ if failure_mode == "kill" else 1
    output = run_command([*command, f"output={model}"], tmp_path / "log", status=status)
    partial_files = list(tmp_path.rglob(f".{file}.*.partial"))
    if failure_mode == "kill":
        assert [path.stat().st_size for path in partial_files] == [1000]
    else:
        assert output.splitlines()[-1].startswith("Error: Cannot write ")
        assert not partial_files
    assert not model.exists()
    [checkpoint] = tmp_path.rglob("round.safetensors")
    assert read_checkpoint(str(checkpoint)).metadata["done"] == (50 if skip_count else 100)

    events = []
    polydomain.train(*overrides, output=str(model), on_event=events.append)
    steps = [event.done for event in events if getattr(event, "stage", "") == "pretrain"]
    assert steps == ([50, 100, 110] if skip_count else [])
    assert read_weights(model) == read_weights(reference_model)
    assert not list(tmp_path.rglob("*.partial"))


def test_a_partial_s3_output_does_not_load_and_a_rerun_completes_it(
    overrides, reference_model, monkeypatch
):
    model, copy = f"{create_s3_bucket(monkeypatch)}/model", storage.copy_file

    def interrupt_manifest_copy(source, destination):
        if destination == f"{model}/{MANIFEST}":
            raise KeyboardInterrupt
        copy(source, destination)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(storage, "copy_file", interrupt_manifest_copy)
        polydomain.train(*overrides, output=model)
    assert WEIGHTS in storage.list_files(model)
    with pytest.raises(PolydomainError, match="is not a polydomain model"):
        load_model(model)

    storage.write_bytes(f"{model}/state/of-another-attempt", b"")
    polydomain.train(*overrides, output=model)
    assert read_weights(model) == read_weights(reference_model)
    assert storage.list_files(model) == storage.list_files(reference_model)
    with pytest.raises(PolydomainError, match="already exists"):
        validate_output_empty(model)


def test_publishing_refuses_a_non_empty_s3_directory(reference_model, monkeypatch):
    directory = f"{create_s3_bucket(monkeypatch)}/photos"
    storage.write_bytes(f"{directory}/holiday.jpg", b"")
    with pytest.raises(PolydomainError, match="already exists"):
        publish_model(reference_model, directory)
    assert storage.list_files(directory) == ["holiday.jpg"]

"""The command line on an embedded Ray, observed from another process."""

import ipaddress
import os
import re
import signal
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import pytest
import ray
from safetensors.torch import load_file

import polydomain
from polydomain.distributed import embedded
from polydomain.errors import PolydomainError
from polydomain.tracking.store import connect
from tests.processes import POLYDOMAIN, run_command, start_command
from tests.shapes import QUICK_OVERRIDES, write_shapes

EXPECTED_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


@pytest.fixture(scope="module")
def overrides(tmp_path_factory):
    """LeNet has no BatchNorm, which in pretraining would normalise each rank's shard separately."""
    directory = tmp_path_factory.mktemp("data")
    source = write_shapes(directory / "source.parquet", ["paper"])
    target = write_shapes(directory / "target.parquet", ["amber"])
    return [
        *QUICK_OVERRIDES,
        *("model.backbone=lenet", "model.image_size=28", "pretrain.learning_rate=1e-4"),
        *("adapt.method=adda", "adapt.steps=10", "adapt.checks=false", "discovery.mode=off"),
        "data.holdout=0",  # The job would warn that so short a training leaves it at chance.
        *(f"data.source={source}", f"data.target={target}", "tracking.uri=off"),
    ]


@pytest.fixture(scope="module")
def single_worker_model(tmp_path_factory, overrides):
    output = tmp_path_factory.mktemp("inline") / "model"
    return Path(polydomain.train(*overrides, "runtime.engine=inline", output=str(output)).output)


@dataclass
class RunObservation:
    model: Path
    output: str = ""
    head_environment: dict = field(default_factory=dict)
    bootstrap_config: str = ""
    listeners: set = field(default_factory=set)
    leaked_processes: list = field(default_factory=list)

    def sample_processes(self, job):
        for process in job.find_processes():
            with suppress(psutil.Error, OSError, KeyError):  # The process is starting or exiting.
                sockets = process.net_connections()
                self.listeners |= {s.laddr for s in sockets if s.status == psutil.CONN_LISTEN}
                if process.name() == "gcs_server" and not self.bootstrap_config:
                    self.head_environment = process.environ()
                    home = Path(self.head_environment["HOME"])
                    self.bootstrap_config = (home / "ray_bootstrap_config.yaml").read_text()
        return job.process.poll() is not None


@pytest.fixture(scope="module")
def two_worker_run(tmp_path_factory, overrides):
    directory = tmp_path_factory.mktemp("two")
    observation = RunObservation(directory / "model")
    command = [*POLYDOMAIN, "train", *overrides, "runtime.workers=2", f"output={observation.model}"]
    # Ray's socket paths in this directory would exceed the AF_UNIX limit.
    (temp_directory := directory / ("t" * 80)).mkdir()
    environment = {"POLYDOMAIN_CACHE": str(directory / "cache"), "TMPDIR": str(temp_directory)}
    with start_command(command, directory / "log", environment) as job:
        job.wait_until(lambda: observation.sample_processes(job))
        observation.output, observation.leaked_processes = job.wait_for_exit(), job.find_processes()
    return observation


def assert_same_network(model, expected_model):
    """Compare by norm, as Adam amplifies rounding errors in a few weights. Rounding changes a
    tensor by up to 0.3%, and omitting one step by 26%."""
    weights, expected_weights = (
        load_file(directory / "weights.safetensors") for directory in (model, expected_model)
    )
    assert weights.keys() == expected_weights.keys()
    assert any(".branches." in name for name in weights)
    for name in (name for name in weights if name.startswith("network.")):
        expected = expected_weights[name]
        assert (weights[name] - expected).norm() <= 0.02 * expected.norm(), name


def test_two_workers_match_one_worker_within_rounding_error(two_worker_run, single_worker_model):
    assert_same_network(two_worker_run.model, single_worker_model)


def test_head_has_the_isolation_environment_and_a_separate_home(two_worker_run):
    assert EXPECTED_ENVIRONMENT.items() <= two_worker_run.head_environment.items()
    assert two_worker_run.head_environment["HOME"] != str(Path.home())
    assert two_worker_run.bootstrap_config.strip() == "{}"
    assert two_worker_run.head_environment["RAY_AUTH_TOKEN"]


def test_embedded_ray_sets_and_restores_the_isolation_environment(monkeypatch):
    """The test runner may set the same variables, so record those that the function sets."""
    variables, init_options = {}, {}
    original_environment, original_variables = embedded.override_environment, dict(os.environ)
    monkeypatch.setattr(
        embedded,
        "override_environment",
        lambda new: variables.update(new) or original_environment(new),
    )
    monkeypatch.setattr(
        ray, "init", lambda address, **kwargs: init_options.update(kwargs, address=address)
    )
    with embedded.start_embedded_ray():
        assert Path(variables["HOME"], "ray_bootstrap_config.yaml").read_text().strip() == "{}"
    assert EXPECTED_ENVIRONMENT.items() <= variables.items()
    assert (init_options["address"], init_options["include_dashboard"]) == ("local", False)
    assert init_options["runtime_env"]["env_vars"]["HOME"] == str(Path.home())
    assert all(os.environ.get(name) == original_variables.get(name) for name in variables)


def test_ray_listens_on_loopback_only(two_worker_run):
    hosts = {ipaddress.ip_address(listener.ip) for listener in two_worker_run.listeners}
    assert len(two_worker_run.listeners) > 5
    assert all((getattr(host, "ipv4_mapped", None) or host).is_loopback for host in hosts), hosts


def test_ray_logs_are_not_printed(two_worker_run):
    assert "pretrain: 100/100" in two_worker_run.output
    ray_log_pattern = r"\b(INFO|WARNING|ERROR|Traceback|raylet|Gloo)\b|Warning|pid=|\d\d:\d\d:\d\d"
    assert not re.search(ray_log_pattern, two_worker_run.output), two_worker_run.output


def test_no_process_outlives_the_command(two_worker_run):
    assert two_worker_run.leaked_processes == []


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "send_signal",
    [
        pytest.param(lambda pid: os.killpg(pid, signal.SIGINT), id="ctrl-c"),
        pytest.param(lambda pid: os.kill(pid, signal.SIGTERM), id="sigterm"),
    ],
)
def test_signal_terminates_all_processes_and_the_job_resumes_with_fewer_workers(
    send_signal, tmp_path, overrides, single_worker_model
):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    command = [*POLYDOMAIN, "train", *overrides, f"output={tmp_path}/model", f"tracking.uri={uri}"]
    command += ["runtime.checkpoint_seconds=0"]

    def get_run_statuses():
        client = connect(uri)
        runs = client.search_runs([client.get_experiment_by_name("polydomain").experiment_id])
        return [run.info.status for run in runs]

    def restore_sigint_handler():  # A shell starts background commands with SIGINT ignored.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with start_command(
        [*command, "runtime.workers=2"], tmp_path / "log", preexec_fn=restore_sigint_handler
    ) as job:
        job.wait_until(lambda: list(tmp_path.glob(".model.unfinished/*/checkpoints/round.*")))
        send_signal(job.process.pid)
        assert "Traceback" not in job.wait_for_exit(status=130)
        assert job.find_processes() == []
    assert get_run_statuses() == ["KILLED"]
    assert not (tmp_path / "model").exists()

    run_command([*command, "runtime.workers=1"], tmp_path / "log")
    assert get_run_statuses() == ["FINISHED"]
    assert_same_network(tmp_path / "model", single_worker_model)


def test_unusable_temp_directory_error_names_ray_tmpdir(tmp_path, monkeypatch):
    (tmp_path / "ray").touch()
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    with pytest.raises(PolydomainError, match="Set RAY_TMPDIR"), embedded.start_embedded_ray():
        pass

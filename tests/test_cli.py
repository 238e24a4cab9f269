import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pytest

import polydomain
from polydomain.cli import main
from tests.quick_jobs import (
    BRIEF_OVERRIDES,
    INLINE_CPU_OVERRIDES,
    write_directory_tree,
    write_parquet,
)
from tests.shapes import create_shapes_table, write_shapes


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Return a function that runs the CLI in this process, in an empty working directory."""

    def run_cli(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, arguments)))
        stdout, stderr = capsys.readouterr()
        return SimpleNamespace(code=exit_info.value.code, out=stdout, err=stderr)

    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(signal.SIGTERM)
    yield run_cli
    signal.signal(signal.SIGTERM, handler)


def run_subprocess(*arguments, **options):
    command = [sys.executable, "-m", "polydomain", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def test_help_lists_the_commands():
    result = run_subprocess("--help")
    assert result.returncode == 0
    assert all(verb in result.stdout for verb in ("demo", "train", "predict", "evaluate", "update"))


def test_subprocess_trains_from_a_yaml_file_with_relative_paths(tmp_path):
    write_directory_tree(create_shapes_table(["paper"], 30), tmp_path / "données")
    write_directory_tree(create_shapes_table(["amber"], 30), tmp_path / "inbox", "{row}.png")
    job_config = "data:\n  source: données\n  target: inbox\noutput: model\n"
    (tmp_path / "job.yaml").write_text(job_config, encoding="utf-8")
    result = run_subprocess(
        "train", "job.yaml", *BRIEF_OVERRIDES, "discovery.mode=off", cwd=tmp_path
    )
    assert result.returncode == 0, result.stderr
    assert str(tmp_path / "model") in result.stdout
    assert "unverified" in result.stdout
    saved_config = json.loads((tmp_path / "model/config.json").read_text())
    assert saved_config["data"]["source"] == [str(tmp_path / "données")]
    assert saved_config["model"]["backbone"] == "small"


def test_unencodable_class_name_is_escaped(tmp_path):
    source = write_directory_tree(
        create_shapes_table(["paper"], 30), tmp_path / "cards", "ë{label}/{row}.png"
    )
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    result = run_subprocess(
        "check", f"data.source={source}", *INLINE_CPU_OVERRIDES, env=environment
    )
    assert result.returncode == 0, result.stderr
    assert "\\xebplus" in result.stdout


def test_predict_and_evaluate_give_the_same_accuracy(cli, trained_model):
    model, data = trained_model.directory, trained_model.target
    assert cli("predict", model, data, "--output", "rows.jsonl", "--probabilities").code == 0
    rows = list(map(json.loads, Path("rows.jsonl").read_text().splitlines()))
    true_labels = create_shapes_table(["amber", "steel"])["label"].to_pylist()
    accuracy = (
        sum(row["label"] == label for row, label in zip(rows, true_labels, strict=True)) / 300
    )

    report = json.loads(cli("evaluate", model, data, "--json").out)
    assert (report["images"], report["accuracy"]) == (300, pytest.approx(accuracy))
    assert list(report["per_domain"]) == ["amber", "steel"]
    assert f"Accuracy: {accuracy:.1%}" in cli("evaluate", model, data).out


def test_evaluate_counts_excluded_images(cli, trained_model):
    images = [image["bytes"] for image in create_shapes_table(["paper"], 4)["image"].to_pylist()]
    data = pa.table({"image": [*images, b"?"], "label": ["across", "down", "ring", None, "plus"]})
    report = polydomain.evaluate(trained_model.directory, write_parquet(data, "data.parquet"))
    assert (report["images"], report["unlabelled"], report["unreadable"]) == (3, 1, 1)
    assert report["unknown_classes"] == ["ring"]
    assert (
        "Left out as unreadable: 1" in cli("evaluate", trained_model.directory, "data.parquet").out
    )


def test_binary_model_reports_apcer_and_bpcer_at_a_threshold(cli):
    data = write_shapes("data.parquet", ["paper"], 40, classes=["across", "plus"])
    cli(
        "train", *BRIEF_OVERRIDES, f"data.source={data}", "data.positive_class=plus", "output=model"
    )

    def get_error_rates(*options):
        binary = json.loads(
            cli("evaluate", "model", data, *INLINE_CPU_OVERRIDES, "--json", *options).out
        )["binary"]
        return binary["apcer"], binary["bpcer"]

    assert get_error_rates("--threshold", 0) == (0, 1)
    assert get_error_rates("--threshold", 1) == (1, 0)
    assert get_error_rates("--bpcer", 0.2)[1] == pytest.approx(0.2)
    assert "APCER" in cli("evaluate", "model", data).out
    assert cli("evaluate", "model", data, "--threshold", 2).code == 1
    assert cli("evaluate", "model", data, "--threshold", 0.5, "--bpcer", 0.2).code == 1


def test_discover_reports_overlap_with_metadata_columns(cli, trained_model):
    target = create_shapes_table(["amber", "steel"]).append_column(
        "desk", pa.array(["a", "b"] * 150)
    )
    data = [
        f"data.source={trained_model.source}",
        f"data.target={write_parquet(target, 't.parquet')}",
    ]
    overrides = [*BRIEF_OVERRIDES, *data, "data.metadata=desk", "discovery.min_support=50"]
    report = json.loads(cli("discover", *overrides, "--json").out)
    assert report["overlap"]["domain"]["nmi"] > 0.6
    assert report["overlap"]["desk"]["nmi"] < 0.1
    assert sum(domain["images"] for domain in report["domains"]) + report["novel_images"] == 450
    assert report["domains"][0]["examples"][0] in cli("discover", *overrides).out.replace("\n", "")
    assert list(Path().iterdir()) == [Path("t.parquet")]


def test_check_counts_images_and_resolves_config_without_training(cli, trained_model):
    data = [f"data.source={trained_model.source}", f"data.target={trained_model.target}"]
    report = json.loads(cli("check", *INLINE_CPU_OVERRIDES, *data, "output=model", "--json").out)
    assert report["roles"]["source"]["classes"] == {"across": 50, "down": 50, "plus": 50}
    assert report["roles"]["target"]["domains"] == {"amber": 150, "steel": 150}
    assert report["config"]["pretrain"]["steps"] > 0
    assert "amber: 150" in cli("check", *INLINE_CPU_OVERRIDES, *data).out
    assert not list(Path().iterdir())


def test_configured_domain_column_may_exist_only_in_the_target(cli):
    source = write_parquet(
        create_shapes_table(["paper"], 30).drop_columns("domain"), "source.parquet"
    )
    target = write_parquet(
        create_shapes_table(["amber"], 30).rename_columns({"domain": "desk"}), "target.parquet"
    )
    job_config = [
        *BRIEF_OVERRIDES,
        f"data.source={source}",
        f"data.target={target}",
        "discovery.mode=given",
    ]
    assert "amber: 30" in cli("check", *job_config, "data.columns.domain=desk").out
    assert "amber" in cli("train", *job_config, "data.columns.domain=desk", "output=model").out
    assert (
        "no column 'dsek'"
        in cli("train", *job_config, "data.columns.domain=dsek", "output=typo").err
    )


def test_update_prints_each_domains_change(cli, trained_model):
    moss = write_shapes("moss.parquet", ["moss"])
    result = cli(
        "update",
        trained_model.directory,
        *INLINE_CPU_OVERRIDES,
        f"data.target={moss}",
        "output=new",
    )
    assert result.code == 0
    assert {"unchanged", "new"} <= set(result.out.split())


def test_special_character_class_names_and_a_single_image_class_are_preserved(cli):
    names = ["<script>", "[red]", "007", "身分証", "a b"]
    write_directory_tree(create_shapes_table(["paper"], 25, classes=names), Path("données"))
    write_directory_tree(
        create_shapes_table(["paper"], 1, seed=1, classes=["lone"]), Path("données")
    )
    target = write_shapes("target.parquet", ["amber"], 30)
    data = ["data.source=données", f"data.target={target}", "data.audit=données"]
    assert cli("train", *BRIEF_OVERRIDES, *data, "discovery.mode=off", "output=modèle").code == 0
    for output in (
        cli("evaluate", "modèle", "données").out,
        cli("check", *INLINE_CPU_OVERRIDES, *data).out,
    ):
        assert all(name in output for name in [*names, "lone"])
    rows = polydomain.predict("modèle", "données", probabilities=True)
    assert rows.column_names[6:-2] == [f"probability_{name}" for name in sorted([*names, "lone"])]


@pytest.mark.parametrize("overrides", [[], ["model.finetune=frozen"], ["discovery.mode=given"]])
def test_minimum_dataset_trains(cli, overrides):
    source = write_shapes("source.parquet", ["paper"], 2)
    data = [f"data.source={source}", f"data.target={write_shapes('t.parquet', ['amber'], 1)}"]
    assert cli("train", *BRIEF_OVERRIDES, *data, *overrides, "output=model").code == 0
    assert polydomain.evaluate("model", source)["images"] == 2


def test_an_unreadable_training_image_is_listed(cli):
    write_directory_tree(create_shapes_table(["paper"], 12), Path("data"))
    Path("data/plus/broken.png").write_bytes(b"not an image")
    result = cli("train", *BRIEF_OVERRIDES, "data.source=data", "output=model")
    assert result.code == 0
    assert "plus/broken.png" in result.out


EXPECTED_ERRORS = {
    "train output=out": "Set data.source",
    "train data.source=good": "Set output",
    "train data.sorce=good": "Did you mean data.source?",
    "train job.yaml": "neither a config file",
    "train data.source=empty output=out": "has no images",
    "train data.source=absent output=out": "does not exist",
    "train data.source=good data.target=empty output=out": "has no images",
    "train data.source=single output=out": "only the class 'plus'",
    "train data.source=broken output=out": "unreadable",
    "train data.source=good output=good": "already exists",
    "train data.source=good output=good/plus/002.png/out": "Cannot write",
    "train data.source=good output=ftp://bucket/out": "local path or an s3://",
    "train data.source=good output=out adapt.method=ada": "Did you mean adda?",
    "train data.source=good output=out model.backbone=lennet": "Did you mean lenet?",
    "train data.source=good output=out data.positive_class=plus": "needs two classes",
    "train data.source=good output=out adapt.class_prior.plsu=1": "Did you mean plus?",
    "train data.source=good output=out runtime.workers=2": "inline has one worker",
    "train data.source=good output=out pretrain.learning_rate=1e30": "diverged",
    "check data.source=single": "only the class 'plus'",
    "discover data.source=good data.metadata=desk": "'desk'",
    "update good data.target=good output=out": "not a polydomain model",
    "predict absent good --output rows.csv": "not a polydomain model",
    "predict MODEL empty --output rows.csv": "has no images",
    "predict MODEL good --output rows.xlsx": ".parquet, .csv or .jsonl",
    "predict MODEL rows.csv --output rows.csv": "is the input",
    "predict MODEL good --output rows.csv --threshold 0.5": "data.positive_class",
    "evaluate MODEL good/plus": "label",
    "evaluate MODEL good --bpcer 0.1": "data.positive_class",
}


@pytest.mark.parametrize("command", EXPECTED_ERRORS)
def test_invalid_command_prints_one_error_line_and_exits_with_status_1(cli, trained_model, command):
    write_directory_tree(create_shapes_table(["paper"], 6), Path("good"))
    write_directory_tree(create_shapes_table(["paper"], 2, classes=["plus"]), Path("single"))
    Path("empty").mkdir()
    for path in list(shutil.copytree("good", Path("broken")).rglob("*.png"))[:3]:
        path.write_bytes(b"")
    verb, *arguments = (
        trained_model.directory if word == "MODEL" else word for word in command.split()
    )
    result = cli(
        verb, *(BRIEF_OVERRIDES if verb in ("train", "check", "discover") else ()), *arguments
    )
    assert (result.code, result.out) == (1, "")
    # Ignore the progress line of each stage that completed before the error.
    (line,) = (line for line in result.err.splitlines() if not line[-1:].isdigit())
    assert line.startswith("Error: ")
    assert EXPECTED_ERRORS[command] in line
    assert not Path("out").exists()
    assert not Path("rows.csv").exists()

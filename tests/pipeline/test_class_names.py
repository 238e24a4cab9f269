"""Whole jobs with SigLIP 2's real weights and text encoder."""

import shutil

import pytest

import polydomain
from tests.drawings import SIDE_COUNTS, write_drawings
from tests.quick_jobs import INLINE_CPU_OVERRIDES

pytestmark = pytest.mark.usefixtures("foundation_weights")
OVERRIDES = [
    *INLINE_CPU_OVERRIDES,
    *("model.backbone=siglip2", "model.image_size=96", "discovery.mode=off"),
    *("discovery.min_support=10", "pretrain.steps=20", "adapt.steps=20"),
]


@pytest.fixture
def output_directory(tmp_path):
    yield tmp_path / "models"
    shutil.rmtree(tmp_path / "models")  # Each model takes 350 MiB.


@pytest.mark.parametrize(
    ("names", "expected_prefix"),
    [
        ({}, "used"),
        ({"circle": "square", "square": "circle"}, "not used: 2 of 3 classes match another"),
        ({"circle": "K7", "square": "genuine", "triangle": "forged"}, "not used"),
    ],
)
def test_names_are_used_only_if_they_describe_the_classes(
    names, expected_prefix, tmp_path, output_directory
):
    source = write_drawings(tmp_path / "source.parquet", "ink", 18, names)
    summary = polydomain.train(*OVERRIDES, data={"source": source}, output=output_directory).summary
    assert summary["text_prior"].startswith(expected_prefix)
    assert polydomain.evaluate(output_directory, source)["accuracy"] == 1


def test_job_without_labels_classifies_by_name_and_can_be_updated(tmp_path, output_directory):
    target = write_drawings(tmp_path / "target.parquet", "chalk", 24)
    data = {"target": target, "audit": target, "class_descriptions": list(SIDE_COUNTS)}
    summary = polydomain.train(*OVERRIDES, data=data, output=output_directory / "1").summary
    assert summary["audit"]["adapted"]["accuracy"] == 1
    assert [(d["branch_status"], d["status"]) for d in summary["domains"]] == [
        ("adapted", "unverified")
    ]

    source = write_drawings(tmp_path / "source.parquet", "ink", 18)
    result = polydomain.update(
        output_directory / "1",
        *INLINE_CPU_OVERRIDES,
        data={"source": source, "audit": target},
        output=output_directory / "2",
    )
    assert result.summary["domains"][0]["change"] == "retrained"
    assert result.summary["audit"]["adapted"]["accuracy"] == 1

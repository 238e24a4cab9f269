import json
import shutil
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch

import polydomain
from polydomain.inference.predictor import Predictor
from polydomain.inference.review import compute_review_reasons, get_reason_names
from polydomain.models.manifest import Domain, DomainStatus
from polydomain.models.router import NOVEL
from polydomain.models.serialization import load_model, read_manifest, save_model
from polydomain.models.unknown_classes import UnknownClassDetector
from polydomain.pipeline.state import load_base_model
from tests.inference.test_predictor import HARDWARE, decode_shapes
from tests.quick_jobs import INLINE_CPU_OVERRIDES, are_tensors_equal, train, write_parquet
from tests.shapes import DOMAINS, create_shapes_table, write_shapes


@pytest.fixture
def get_reasons(trained_model):
    def compute_names(attack_scores, domain_ids=None, is_unknown=None, **fields):
        domains = [Domain(name="a"), Domain(name="b", status=DomainStatus.UNRELIABLE)]
        fields = {"classes": ["attack", "genuine"], "positive_class": "attack", **fields}
        manifest = read_manifest(str(trained_model.directory))
        scores, row_count = torch.tensor(attack_scores), len(attack_scores)
        reasons = compute_review_reasons(
            manifest.model_copy(update={"domains": domains, "min_confidence": 0.8, **fields}),
            torch.stack([scores, 1 - scores], 1),
            torch.tensor(domain_ids or [0] * row_count),
            torch.tensor(is_unknown or [False] * row_count),
        )
        return get_reason_names(reasons.numpy()).tolist()

    return compute_names


def test_reasons_follow_their_precedence(get_reasons):
    reasons = get_reasons([0.5] * 5 + [0.9], [NOVEL, 1, NOVEL, 1, 0, 0], [True] * 2 + [False] * 4)
    assert reasons == [
        *("unknown_class", "unknown_class", "novel_domain", "unreliable_domain"),
        *("low_confidence", None),
    ]


@pytest.mark.parametrize(
    ("threshold", "confident_scores", "unconfident_scores"),
    [
        (None, [0.0, 0.19, 0.81, 1.0], [0.21, 0.79, float("nan")]),
        (0.5, [0.19, 0.81], [0.21, 0.79]),
        (0.02, [0.019, 0.08, 0.5], [0.021, 0.07]),
        (0.9, [0.68, 0.91], [0.7, 0.89]),
        (0.0, [0.0, 0.01, 1.0], [float("nan")]),
    ],
)
def test_low_confidence_is_relative_to_the_threshold(
    get_reasons, threshold, confident_scores, unconfident_scores
):
    assert set(get_reasons(confident_scores, threshold=threshold)) == {None}
    assert set(get_reasons(unconfident_scores, threshold=threshold)) == {"low_confidence"}


def test_min_confidence_is_stored_and_can_be_overridden(trained_model, tmp_path):
    model = train(
        tmp_path / "model", trained_model.source, None, "decision.min_confidence=0"
    ).output
    assert read_manifest(model).min_confidence == 0
    for overrides, expected in (([], False), (["decision.min_confidence=1"], True)):
        config = [*INLINE_CPU_OVERRIDES, *overrides]
        rows = polydomain.predict(model, trained_model.source, config=config)
        assert any(rows["review"].filter(~rows["novel"].to_numpy()).to_pylist()) == expected
        report = polydomain.evaluate(model, trained_model.source, config=config)
        assert report["review"]["fraction"] == rows["review"].to_numpy().mean()


def test_model_without_min_confidence_gets_the_default(trained_model, tmp_path):
    fields = json.loads((trained_model.directory / "model.json").read_text())
    default = fields.pop("min_confidence")
    (tmp_path / "model.json").write_text(json.dumps(fields))
    assert read_manifest(str(tmp_path)).min_confidence == default


@pytest.fixture(scope="module")
def model_with_detector(trained_model, tmp_path_factory):
    """Its detector knows two of the classes in the source's domain, and no other domain."""
    directory = shutil.copytree(trained_model.directory, tmp_path_factory.mktemp("unknown") / "m")
    model = load_model(str(directory))
    predictor, pixels = Predictor(model, HARDWARE), decode_shapes(model, ["paper"])[:3]
    domain_ids = predictor.predict(pixels).domain_ids
    stages = predictor.get_branch(int(domain_ids[0])).stages
    prototypes = torch.nn.functional.normalize(stages(predictor.encode(torch.tensor(pixels))[0]))
    detector = UnknownClassDetector(
        torch.zeros(()), prototypes, domain_ids, torch.tensor([-1, -1, torch.inf])
    )
    model = replace(model, unknown_class_detector=detector)
    save_model(model, str(directory))
    return str(directory), model


def test_unknown_class_is_flagged_in_its_domain_and_keeps_its_label(model_with_detector, tmp_path):
    data = write_shapes(tmp_path / "data.parquet", ["paper", "amber"], 3, seed=3)
    rows = polydomain.predict(model_with_detector[0], data, config=INLINE_CPU_OVERRIDES).to_pylist()
    (row,) = [row for row in rows if row["review_reason"] == "unknown_class"]
    assert (row["id"], row["label"], row["review"]) == ("paper/2.png", "plus", True)


def test_evaluation_scores_the_unknown_classes(model_with_detector, tmp_path):
    table = create_shapes_table(["paper"], 3, seed=3).drop_columns("label")
    table = table.append_column("label", pa.array(["across", "down", "ring"]))
    data = write_parquet(table, tmp_path / "data.parquet")
    report = polydomain.evaluate(model_with_detector[0], data, config=INLINE_CPU_OVERRIDES)
    assert report["accuracy"] == pytest.approx(2 / 3)
    assert report["review"]["h_score"] == report["review"]["per_domain"]["paper"]["h_score"] == 1


def test_update_inherits_the_detector(model_with_detector):
    directory, model = model_with_detector
    inherited = load_base_model(directory, HARDWARE).unknown_class_detector
    assert are_tensors_equal(inherited.to_stored(), model.unknown_class_detector.to_stored())


def test_exported_graph_has_the_same_reasons(model_with_detector):
    model = model_with_detector[1]
    predictor, pixels = Predictor(model, HARDWARE), torch.tensor(decode_shapes(model, DOMAINS))
    expected = predictor(pixels)
    assert {"unknown_class", "novel_domain"} < set(
        get_reason_names(expected.review_reasons.numpy())
    )
    exported = torch.export.export(predictor, (torch.zeros_like(pixels),)).module()
    torch.testing.assert_close(tuple(exported(pixels)), tuple(expected))


def test_audit_and_evaluate_report_the_same_review(tmp_path):
    classes = ["across", "down"]
    source = write_shapes(tmp_path / "source.parquet", ["paper"], 200, classes=classes)
    audit = write_shapes(tmp_path / "audit.parquet", ["paper", "moss"], 30, seed=1, classes=classes)
    overrides = [f"data.audit={audit}", "data.positive_class=down", "decision.bpcer=0.2"]
    result = train(tmp_path / "model", source, None, *overrides, "pretrain.steps=30")
    for name, source_only in (("adapted", False), ("source_only", True)):
        report = polydomain.evaluate(
            result.output, audit, source_only=source_only, config=INLINE_CPU_OVERRIDES
        )
        assert result.summary["audit"][name]["review"] == report["review"]
    assert report["review"]["per_domain"]["moss"]["by_reason"]["novel_domain"] == 1

    report = polydomain.evaluate(result.output, audit, bpcer=0.5, config=INLINE_CPU_OVERRIDES)
    rows = polydomain.predict(
        result.output, audit, threshold=report["threshold"], config=INLINE_CPU_OVERRIDES
    )
    assert report["review"]["fraction"] == np.mean(rows["review"].to_numpy())

"""Label-free validation rejects harmful adaptation and skips unnecessary adaptation."""

import torch
from torch.nn import functional

import polydomain
from polydomain.methods.base import Method
from tests.quick_jobs import load_weights, train
from tests.shapes import write_shapes

OVERRIDES = ["pretrain.steps=60", "discovery.mode=off", "model.branch_point=4", "adapt.checks=true"]
COLLAPSING_METHOD = "tests.training.test_validation:CollapsingMethod"


class CollapsingMethod(Method):
    """Trains the branch to predict class 0 for every image."""

    learning_rate = 0.05

    def losses(self, batch):
        logits = self.branch.classify(self.target_features(batch))
        return {"collapse": functional.cross_entropy(logits, torch.zeros(len(logits)).long())}


def test_a_collapsed_branch_falls_back_unless_the_checks_are_off(trained_model, tmp_path):
    overrides = [*OVERRIDES, "adapt.steps=20", f"adapt.method={COLLAPSING_METHOD}"]
    data, checked, unchecked = trained_model.target, tmp_path / "checked", tmp_path / "unchecked"

    (domain,) = train(checked, trained_model.source, data, *overrides).summary["domains"]
    assert domain["branch"] == "general"
    assert domain["verdict"].startswith("fell back")
    assert all(name.startswith("general.") for name in load_weights(checked, "network.branches."))
    assert polydomain.evaluate(checked, data) == polydomain.evaluate(
        checked, data, source_only=True
    )

    train(unchecked, trained_model.source, data, *overrides, "adapt.checks=false")
    assert set(polydomain.predict(unchecked, data)["label"].to_pylist()) == {"across"}


def test_disagreement_with_the_source_model_lowers_confidence(trained_model, tmp_path):
    overrides = [*OVERRIDES, "adapt.steps=20", f"adapt.method={COLLAPSING_METHOD}"]
    data = trained_model.target
    train(tmp_path / "model", trained_model.source, data, *overrides, "adapt.checks=false")
    assert polydomain.predict(tmp_path / "model", data)["confidence"].to_numpy().mean() < 0.7


def test_target_without_domain_shift_is_not_adapted(trained_model, tmp_path):
    target = write_shapes(tmp_path / "target.parquet", ["paper"], seed=1)
    (domain,) = train(tmp_path / "model", trained_model.source, target, *OVERRIDES).summary[
        "domains"
    ]
    assert domain["branch"] == "general"
    assert domain["verdict"].startswith("not adapted")


def test_collapsed_domain_is_unreliable_and_all_its_images_are_under_review(
    trained_model, tmp_path
):
    overrides = [*OVERRIDES, "adapt.steps=20", f"adapt.method={COLLAPSING_METHOD}"]
    data, model = trained_model.target, tmp_path / "model"
    overrides += ["adapt.checks=false", "discovery.mode=given"]
    summary = train(model, trained_model.source, data, *overrides).summary
    unreliable = [
        domain["name"] for domain in summary["domains"] if domain["status"] == "unreliable"
    ]
    assert unreliable == ["amber", "steel"]
    assert "100% of its images one class" in summary["domains"][0]["status_reason"]
    assert all(polydomain.predict(model, data)["review"].to_pylist())

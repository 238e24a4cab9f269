"""The patch head on two Ray workers, in a search, and as a logged MLflow model."""

import mlflow.pyfunc
import pandas as pd
import pytest

import polydomain
from polydomain.synthetic.designs import OSTRAVANE, VELDORIA
from tests.specimens import encode_jpeg, render_cards, write_cards

pytestmark = pytest.mark.exhaustive


@pytest.fixture
def config(tmp_path):
    data = {
        "source": write_cards(tmp_path / "source.parquet", VELDORIA, 18),
        "target": write_cards(tmp_path / "target.parquet", OSTRAVANE, 18),
        "positive_class": "tampered",
    }
    training = {"steps": 10, "batch_size": 8}
    return {"data": data, "model.head": "patch", "pretrain": training, "adapt": training}


def test_two_workers_train_a_model_that_mlflow_serves(config, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    overrides = ["runtime.workers=2", "runtime.device=cpu", "tracking.register_as=cards"]
    result = polydomain.train(config, *overrides, output=tmp_path / "model")
    names = {domain["unlabelled"]: domain["name"] for domain in result.summary["domains"]}
    assert names.keys() == {0, 18}
    images = [encode_jpeg(render_cards(design, 1)[0]) for design in (VELDORIA, OSTRAVANE)]
    served = mlflow.pyfunc.load_model("models:/cards/1").predict(pd.DataFrame({"image": images}))
    assert served["domain"].tolist() == [names[0], names[18]]


def test_a_search_over_thresholds_trains_one_trial(config, tmp_path):
    overrides = ["runtime.engine=inline", "tracking.uri=off", "tune.trials=3"]
    result = polydomain.tune(config, *overrides, output=tmp_path / "model")
    states = [trial["state"] for trial in result.summary["search"]["trials"]]
    assert states == ["trained", "repeat", "repeat"]

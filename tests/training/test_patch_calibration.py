import numpy as np
import pytest

from polydomain.documents.crops import IGNORED
from polydomain.training.patches.calibration import fit_calibration


def draw_scores(rng, is_forged):
    return np.where(
        is_forged, rng.normal(7, 2.5, len(is_forged)), rng.gumbel(-1, 0.6, len(is_forged))
    )


@pytest.mark.parametrize("is_labelled", [False, True])
@pytest.mark.parametrize("forged_fraction", [0, 0.02, 0.3, 0.55])
def test_threshold_separates_the_classes_at_any_forged_fraction(forged_fraction, is_labelled):
    rng = np.random.default_rng(0)
    is_forged = np.arange(150) < 150 * forged_fraction
    labels = is_forged * 1 if is_labelled else np.full(150, IGNORED)
    calibration = fit_calibration(
        draw_scores(rng, is_forged), labels, draw_scores(rng, [True] * 48)
    )
    expected = np.arange(2000) < 1000
    predicted = calibration.slope * draw_scores(rng, expected) + calibration.intercept > 0
    assert np.mean(predicted == expected) > 0.96
    assert calibration.forged_fraction == pytest.approx(forged_fraction, abs=0.04)
    assert calibration.generated_auc > 0.95


def test_scores_without_signal_give_a_low_auc_and_low_confidence():
    rng = np.random.default_rng(0)
    scores, generated_scores = rng.gumbel(size=150), rng.gumbel(size=48)
    calibration = fit_calibration(scores, np.full(150, IGNORED), generated_scores)
    assert calibration.generated_auc < 0.75
    assert np.median(np.abs(calibration.slope * scores + calibration.intercept)) < np.log(4)

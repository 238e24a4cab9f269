import numpy as np

from polydomain.explanation.overlay import render_overlay
from polydomain.explanation.regions import Region, find_regions


def test_separate_peaks_become_regions_in_image_pixels_best_first():
    score_map = np.full((20, 40), -3, np.float32)
    score_map[2:4, 5:10], score_map[10:15, 30:40] = 2, 6
    score_map[15:17, 30:40] = 1  # It is connected to the higher peak.
    assert find_regions(score_map, (80, 60)) == [Region(60, 30, 20, 15, 6), Region(10, 6, 10, 6, 2)]


def test_a_map_without_evidence_has_one_region_and_no_color():
    score_map = np.full((8, 8), -5, np.float32)
    score_map[1, 2], score_map[6, 6] = -1, -2
    assert find_regions(score_map, (8, 8)) == [Region(2, 1, 1, 1, -1)]
    pixels = np.full((16, 16, 3), 90, np.uint8)
    np.testing.assert_array_equal(render_overlay(pixels, score_map), pixels)


def test_overlay_colors_only_the_area_above_zero():
    score_map, pixels = np.full((8, 8), -1, np.float32), np.full((16, 32, 3), 90, np.uint8)
    score_map[:2, 4:] = 3
    is_colored = (np.array(render_overlay(pixels, score_map)) != pixels).any(2)
    assert is_colored[:4, 16:].all()
    assert not is_colored[6:].any()
    assert not is_colored[:, :12].any()

"""`explain`, on images whose class is decided by a mark at a random position."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import ExifTags, Image

import polydomain
from polydomain import PolydomainError
from polydomain.cli.commands import app
from polydomain.explanation.attribution import compute_score_maps
from polydomain.inference.predictor import Predictor
from polydomain.models.hardware import select_hardware
from polydomain.models.serialization import load_model
from tests.data.samples import encode_image
from tests.quick_jobs import read_files, train, write_parquet
from tests.shapes import create_shapes_table

WIDTH, HEIGHT, MARK_SIZE = 96, 64, 14
MARKED_COLOR, DISTRACTOR_COLOR = (255, 255, 60), (20, 20, 20)


def draw_image(rng, is_marked):
    """Return an image with a dark square and perhaps a yellow one, and the yellow one's center."""
    pixels = rng.normal(128, 4, (HEIGHT, WIDTH, 3))
    lefts = rng.permutation([rng.integers(4, 24), rng.integers(56, 78)])
    tops = rng.integers(4, HEIGHT - MARK_SIZE - 4, 2)
    colors = [MARKED_COLOR if is_marked else 128, DISTRACTOR_COLOR]
    for left, top, color in zip(lefts, tops, colors, strict=True):
        pixels[top : top + MARK_SIZE, left : left + MARK_SIZE] = color
    return Image.fromarray(pixels.astype(np.uint8)), np.array([lefts[0], tops[0]]) + MARK_SIZE / 2


def train_on_marks(root, *overrides):
    rng = np.random.default_rng(0)
    images = [encode_image(draw_image(rng, index % 2)[0]) for index in range(120)]
    table = pa.table({"image": images, "label": ["plain", "marked"] * 60})
    source = write_parquet(table, root / "source.parquet")
    defaults = ["discovery.mode=off", "pretrain.steps=60", "pretrain.text_prior=false"]
    train(root / "model", source, None, *defaults, "augment.strength=0", *overrides)
    return root / "model"


def read_rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def measure_hit_rate(model, root):
    """Return how often the best region is small and holds the mark, in rotated, larger files."""
    rng, exif = np.random.default_rng(1), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    images, centers = zip(*(draw_image(rng, True) for _ in range(10)), strict=True)
    stored = [i.resize((3 * WIDTH, 3 * HEIGHT)).rotate(90, expand=True) for i in images]
    table = pa.table({"image": [encode_image(image, exif=exif) for image in stored]})
    polydomain.explain(model, write_parquet(table, root / "data.parquet"), root / "out")
    best_rows = {row["id"]: row for row in reversed(read_rows(root / "out/regions.csv"))}
    hits = []
    for index, center in enumerate(centers):
        row = best_rows[str(index)]
        assert Image.open(root / "out" / row["heatmap"]).size == (3 * WIDTH, 3 * HEIGHT)
        start, size = np.array([int(row[k]) / 3 for k in ("x", "y", "width", "height")]).reshape(
            2, 2
        )
        is_inside = ((start <= center) & (center <= start + size)).all()
        hits.append(is_inside and size.prod() < WIDTH * HEIGHT / 6)
    return np.mean(hits)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return train_on_marks(tmp_path_factory.mktemp("marks"), "model.image_size=[32,32]")


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    draw_image(np.random.default_rng(0), True)[0].save(tmp_path / "data/a.png")
    return tmp_path / "data"


def test_best_region_of_the_predicted_class_is_the_mark_in_a_letterboxed_image(model, tmp_path):
    assert measure_hit_rate(model, tmp_path) >= 0.9


@pytest.mark.parametrize(
    "overrides",
    [
        "model.backbone=lenet model.image_size=28",
        "model.backbone=test_resnet model.pretrained=false",
        "model.backbone=test_vit model.pretrained=false pretrain.learning_rate=0.0005 "
        "pretrain.steps=100",
        "model.backbone=siglip2+dinov2 pretrain.steps=400",
        pytest.param(
            "model.backbone=siglip2+dinov2 model.finetune=lora", marks=pytest.mark.exhaustive
        ),
    ],
)
def test_every_backbone_localizes_the_positive_class(overrides, tiny_towers, tmp_path):
    defaults = ["model.image_size=32", "data.positive_class=marked"]
    model = train_on_marks(tmp_path, *defaults, *overrides.split())
    assert measure_hit_rate(model, tmp_path) >= 0.9


def test_the_positive_class_is_explained_even_if_it_is_not_predicted(model):
    predictor = Predictor(load_model(str(model)), select_hardware("cpu", "fp32"))
    image, _ = draw_image(np.random.default_rng(0), True)
    pixels = predictor.manifest.preprocessor(encode_image(image))[None]
    opposite = predictor.with_manifest(
        predictor.manifest.model_copy(update={"positive_class": "plain"})
    )
    score_maps = compute_score_maps(predictor, pixels)
    assert score_maps.max() > 0.5
    np.testing.assert_allclose(compute_score_maps(opposite, pixels), -score_maps, atol=1e-4)


def test_the_serving_branch_is_explained(trained_model):
    predictor = Predictor(load_model(str(trained_model.directory)), select_hardware("cpu", "fp32"))
    content = create_shapes_table(["amber"], 1)["image"][0]["bytes"].as_py()
    pixels = predictor.manifest.preprocessor(content)[None]
    branch = predictor.get_branch(int(predictor.predict(pixels).domain_ids[0]))
    assert branch is not predictor.network.general
    score_maps = compute_score_maps(predictor, pixels)
    branch.temperature *= 2
    np.testing.assert_allclose(compute_score_maps(predictor, pixels), score_maps / 2, atol=1e-5)


def test_a_format_1_model_is_explained(data, tmp_path):
    polydomain.explain(Path(__file__).parents[1] / "models/format-1", data, tmp_path / "out")
    assert float(read_rows(tmp_path / "out/regions.csv")[0]["score"]) > 0


def test_any_id_gets_its_own_file_and_an_unreadable_image_loses_no_other(model, data, tmp_path):
    ids = ["../../up", "Case", "case", "case", "=1+1", "/" + "é" * 400, "NUL", "damaged"]
    images = [(data / "a.png").read_bytes()] * 7 + [b"not an image"]
    source = write_parquet(pa.table({"id": ids, "image": images}), tmp_path / "data.parquet")
    app(["explain", str(model), source, "--output", str(tmp_path / "out")], standalone_mode=False)

    files = {row["heatmap"]: row["id"] for row in read_rows(tmp_path / "out/regions.csv")}
    assert list(files.values()) == [*ids[:4], "'=1+1", *ids[5:7]]
    assert len({name.lower() for name in files}) == 7
    assert {path.name for path in (tmp_path / "out").glob("*.png")} == set(files)
    assert [row["id"] for row in read_rows(tmp_path / "out/unreadable.csv")] == ["damaged"]


def test_a_rerun_replaces_only_earlier_output(model, data, tmp_path):
    output = tmp_path / "out"
    (data / "z.png").write_bytes(b"damaged")
    polydomain.explain(model, data, output)
    shutil.copy(data / "a.png", output / "photo.png")
    (data / "a.png").replace(data / "z.png")
    polydomain.explain(model, data, output)
    names = {path.name for path in output.iterdir()}
    assert names == {"000000-z_png.heatmap.png", "photo.png", "regions.csv"}


@pytest.mark.parametrize(
    ("input_path", "output_path", "message"),
    [
        ("data", "data", "is in the input"),
        ("data", "link/heatmaps", "is in the input"),
        ("data", "data/a.png", "is not a directory"),
        ("data", "other", "regions.csv that explain did not write"),
        ("out/*.png", "out", "holds input files"),
    ],
)
def test_an_output_that_would_damage_data_is_refused(
    model, data, input_path, output_path, message, tmp_path
):
    polydomain.explain(model, data, tmp_path / "out")
    (tmp_path / "link").symlink_to(data)
    (tmp_path / "other").mkdir()
    (tmp_path / "other/regions.csv").write_text("region,population\n")
    files = read_files(tmp_path)
    with pytest.raises(PolydomainError, match=message):
        polydomain.explain(model, tmp_path / input_path, tmp_path / output_path)
    assert read_files(tmp_path) == files

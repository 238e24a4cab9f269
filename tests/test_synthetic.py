import io
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from polydomain.errors import PolydomainError
from polydomain.synthetic import cards, designs, write_specimens

PER_DOMAIN = 20
TARGET_DOMAINS = ["ostravane-dim-phone", "quilmara-glare", "tessarim-cold-webcam"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_specimens(tmp_path_factory.mktemp("cards") / "new", per_domain=PER_DOMAIN)


def read_rows(path):
    return pq.read_table(path).to_pylist()


def read_jpegs(files):
    paths = files.source, files.target, files.audit
    return [row["image"]["bytes"] for path in paths for row in read_rows(path)]


def test_source_is_one_domain_with_35_percent_tampered(files):
    counts = Counter((row["domain"], row["label"]) for row in read_rows(files.source))
    assert counts == {("veldoria-flatbed", "genuine"): 13, ("veldoria-flatbed", "tampered"): 7}


def test_audit_set_is_three_shuffled_target_domains(files):
    audit = read_rows(files.audit)
    assert Counter((row["domain"], row["label"]) for row in audit) == {
        (domain, label): count
        for domain in TARGET_DOMAINS
        for label, count in (("genuine", 13), ("tampered", 7))
    }
    assert {row["domain"] for row in audit[:PER_DOMAIN]} == set(TARGET_DOMAINS)


def test_target_has_no_label_or_domain(files):
    assert pq.read_schema(files.target).names == ["image", "id"]
    assert [(row["id"], row["image"]["path"]) for row in read_rows(files.target)] == [
        (f"target-{index:05d}", f"target-{index:05d}.jpg") for index in range(3 * PER_DOMAIN)
    ]


def test_images_are_jpegs_in_the_hugging_face_schema(files):
    image_type = pq.read_schema(files.source).field("image").type
    assert image_type == pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    images = [Image.open(io.BytesIO(jpeg)) for jpeg in read_jpegs(files)]
    assert {(image.format, image.mode, image.size) for image in images} == {
        ("JPEG", "RGB", (384, 240))
    }


def test_cards_are_unique(files):
    assert len(set(read_jpegs(files))) == 7 * PER_DOMAIN


def test_cards_are_deterministic_for_a_seed(files, tmp_path):
    same_seed_files = write_specimens(tmp_path / "same_seed", per_domain=PER_DOMAIN)
    other_seed_files = write_specimens(tmp_path / "other_seed", per_domain=PER_DOMAIN, seed=1)
    assert read_jpegs(same_seed_files) == read_jpegs(files)
    assert set(read_jpegs(other_seed_files)).isdisjoint(read_jpegs(files))


@pytest.mark.parametrize(
    "design",
    [designs.VELDORIA, designs.OSTRAVANE, designs.QUILMARA, designs.TESSARIM],
    ids=lambda design: design.country,
)
def test_tampering_is_local_and_preserves_the_specimen_mark(design):
    for seed in range(20):
        genuine = np.asarray(
            cards.render_genuine_card(design, np.random.default_rng(seed)), dtype=int
        )
        tampered = np.asarray(
            cards.render_tampered_card(design, np.random.default_rng(seed)), dtype=int
        )
        changed_mask = np.abs(tampered - genuine).max(axis=2) > 30
        assert 0.003 < changed_mask.mean() < 0.12
        assert not changed_mask[216:, 146:240].any()


@pytest.mark.parametrize("invalid_arguments", [{"per_domain": 1}, {"seed": -1}])
def test_invalid_argument_error_names_the_parameter(tmp_path, invalid_arguments):
    with pytest.raises(PolydomainError, match=next(iter(invalid_arguments))):
        write_specimens(tmp_path, **invalid_arguments)

import numpy as np
import pytest
from torch.nn import functional

import polydomain
from polydomain import PolydomainError
from polydomain.config.loading import load_config
from polydomain.driver.base_model import BaseModelInfo
from polydomain.driver.class_embeddings import PROMPT_TEMPLATES, split_words
from polydomain.driver.ingestion import scan_all_locations
from polydomain.driver.job_context import open_job, validate_names
from polydomain.driver.planning import plan_job, plan_variant
from polydomain.events import ignore_event
from polydomain.models.backbones.text import embed_texts
from tests.quick_jobs import BRIEF_OVERRIDES, INLINE_CPU_OVERRIDES, train
from tests.shapes import CLASSES, write_shapes
from tests.tiny_towers import SIGLIP

pytestmark = pytest.mark.usefixtures("tiny_towers")
BACKBONE = "siglip2+dinov2"


@pytest.fixture
def shapes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return write_shapes(tmp_path / "shapes.parquet", ["paper"], 12)


def open_context(*sources):
    config = load_config(*INLINE_CPU_OVERRIDES, *sources)
    validate_names(config)
    return open_job(config, scan_all_locations(config), ignore_event, publishes=False)


def plan(*sources):
    with open_context(*sources) as context:
        return plan_job(context).job


def plan_with_source(source, *sources):
    return plan(f"data.source={source}", f"model.backbone={BACKBONE}", *sources)


def embed_classes(texts):
    embeddings = [embed_texts(BACKBONE, list(map(t.format, texts))) for t in PROMPT_TEMPLATES]
    return pytest.approx(functional.normalize(sum(embeddings)).numpy(), abs=1e-5)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Tomato___Early-blight", "Tomato Early blight"),
        ("driverLicense", "driver License"),
        ("IDCard", "ID Card"),
        ("DVDs", "DVDs"),
    ],
)
def test_class_names_are_split_into_words(name, expected):
    assert split_words(name) == expected


def test_a_class_is_embedded_by_its_description_or_else_its_name(shapes, tmp_path):
    (tmp_path / "job.yaml").write_text("data: {class_descriptions: {Plus: 'a {cross}', down: }}")
    job = plan_with_source(shapes, tmp_path / "job.yaml", "data.class_descriptions.across=a bar")
    assert job.config.data.class_descriptions == {
        "plus": "a {cross}",
        "down": "",
        "across": "a bar",
    }
    assert job.class_embeddings == embed_classes(["a bar", "down", "a cross"])


def test_a_description_of_an_unknown_class_is_refused(shapes):
    with pytest.raises(PolydomainError, match=r"class_descriptions: .*'pluss'\. Did you mean plus"):
        plan_with_source(shapes, "data.class_descriptions.pluss=a cross")


@pytest.mark.parametrize(
    "override", ["pretrain.text_prior=false", "model.pretrained=false", "model.backbone=dinov2"]
)
def test_without_a_text_prior_there_are_no_embeddings(shapes, override):
    assert plan_with_source(shapes, override).class_embeddings is None


def test_a_repeated_job_loads_no_text_encoder(shapes):
    expected = plan_with_source(shapes).class_embeddings
    SIGLIP.weights.get_cached_path().unlink()
    assert np.array_equal(plan_with_source(shapes).class_embeddings, expected)


def test_a_truncated_cache_entry_is_computed_again(shapes, tmp_path):
    plan_with_source(shapes)
    next(tmp_path.glob("cache/polydomain/features/*/*.safetensors")).write_bytes(b"short")
    assert plan_with_source(shapes).class_embeddings == embed_classes(CLASSES)


def test_check_needs_no_weights(shapes):
    SIGLIP.weights.get_cached_path().unlink()
    data = {"target": shapes, "class_descriptions": CLASSES}
    report = polydomain.check(*INLINE_CPU_OVERRIDES, data=data)
    assert report["config"]["model"]["backbone"] == BACKBONE


def test_a_search_has_embeddings_for_each_variant_and_trial_that_can_use_them(shapes):
    search = {"tune": {"search": {"pretrain.text_prior": {"choices": [False, True]}}}}
    with open_context(f"data.source={shapes}", "pretrain.text_prior=false", search) as context:
        base_plan = plan_job(context, is_search=True)
        config = load_config(context.config, f"model.backbone={BACKBONE}")
        variant = plan_variant(context, base_plan, config)
    assert base_plan.job.class_embeddings is None
    assert variant.class_embeddings == embed_classes(CLASSES)


def test_an_update_inherits_descriptions_and_embeds_nothing(shapes, tmp_path):
    overrides = [f"model.backbone={BACKBONE}", "data.class_descriptions.Plus=a cross"]
    train(tmp_path / "model", shapes, None, *overrides)
    base_model = BaseModelInfo.load(str(tmp_path / "model"))
    config = base_model.derive_config(
        {"data.source": shapes, "data.class_descriptions.down": "bar"}
    )
    with open_context(config) as context:
        job = plan_job(context, base_model).job
    assert job.config.data.class_descriptions == {"plus": "a cross", "down": "bar"}
    assert job.class_embeddings is None


def test_class_names_alone_plan_a_job_with_no_labelled_sample(shapes):
    descriptions = [
        "data.class_descriptions=[plus, Down, across]",
        "data.class_descriptions.plus=ring",
    ]
    job = plan(f"data.target={shapes}", f"data.audit={shapes}", *descriptions)
    assert job.classes == ["Down", "across", "plus"]
    assert (len(job.samples), job.samples.is_labelled.sum(), len(job.audit_shards)) == (12, 0, 1)
    assert (job.architecture.backbone, job.architecture.image_size) == (BACKBONE, 160)
    assert job.class_embeddings == embed_classes(["down", "across", "ring"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.class_descriptions=", "Set data.source .* data.class_descriptions"),
        ("data.class_descriptions=[ring]", "two classes or more, not 1"),
        ("data.target=", "Set data.target"),
        ("model.backbone=dinov2", "dinov2 has no text encoder"),
        ("model.pretrained=false", "model.pretrained=false"),
        ("pretrain.text_prior=false", "pretrain.text_prior=false"),
        ("decision.bpcer=0.1 data.positive_class=ring", "decision.bpcer needs labelled"),
        ("model.finetune=full", "model.finetune=full needs labelled"),
        ("adapt.method=adda", "adapt.method=adda needs labelled"),
        ("adapt.class_prior=source", "class_prior=source needs labelled"),
    ],
)
def test_settings_that_class_names_alone_cannot_support_are_refused(overrides, message):
    with pytest.raises(PolydomainError, match=message):
        plan("data.target=inbox", "data.class_descriptions=[ring, bar]", *overrides.split())


def test_a_search_needs_a_source():
    with pytest.raises(PolydomainError, match=r"tune needs data\.source"):
        polydomain.tune(*BRIEF_OVERRIDES, data={"target": "inbox", "class_descriptions": CLASSES})

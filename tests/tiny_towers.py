"""Tiny stand-ins for SigLIP 2 and DINOv2: random weights, in the real files' layout."""

from dataclasses import replace
from functools import cache

import timm
import torch
from safetensors.torch import save
from timm.models import PretrainedCfg, VisionTransformer, register_model
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from polydomain.models.backbones.towers import FOUNDATION_TOWERS

COMMIT = "0" * 40
WORDS = [
    "<pad>",
    "<eos>",
    "<unk>",
    "a",
    "photo",
    "of",
    "ring",
    "cross",
    "bar",
    "across",
    "down",
    "plus",
]


def _build_model(mean, options, **architecture):
    options = {key: options[key] for key in ("img_size", "weight_init") if key in options}
    model = VisionTransformer(num_classes=0, depth=6, num_heads=2, **options, **architecture)
    model.pretrained_cfg = PretrainedCfg(mean=(mean,) * 3, std=(mean,) * 3).to_dict()
    return model


@register_model
def tiny_siglip(**options):
    return _build_model(0.5, options, embed_dim=64, class_token=False, global_pool="map")


@register_model
def tiny_dino(**options):
    return _build_model(0.3, options, embed_dim=32, patch_size=14, init_values=1.0)


SIGLIP = replace(FOUNDATION_TOWERS["siglip2"][0], timm_name="tiny_siglip", feature_dim=64)
DINO = replace(FOUNDATION_TOWERS["dinov2"][0], timm_name="tiny_dino", feature_dim=32)
TOWERS = {"siglip2+dinov2": (SIGLIP, DINO), "siglip2": (SIGLIP,), "dinov2": (DINO,)}


def _create_text_tensors():
    shapes = {
        "token_embedding.weight": (len(WORDS), 64),
        "positional_embedding": (8, 64),
        "transformer.resblocks.0.attn.in_proj_weight": (192, 64),
        "transformer.resblocks.0.attn.in_proj_bias": (192,),
    }
    block = {"ln_1": (64,), "ln_2": (64,), "attn.out_proj": (64, 64)}
    block |= {"mlp.c_fc": (256, 64), "mlp.c_proj": (64, 256)}
    layers = {f"transformer.resblocks.0.{name}": shape for name, shape in block.items()}
    for name, shape in (layers | {"ln_final": (64,), "text_projection": (64, 64)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return {f"text.{key}": 0.3 * torch.randn(shape) for key, shape in shapes.items()}


@cache
def create_files():
    """Return each `HubFile`'s content."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        siglip = timm.create_model("tiny_siglip", img_size=32).state_dict(prefix=SIGLIP.key_prefix)
        dino = timm.create_model("tiny_dino", img_size=42).state_dict()
        text = _create_text_tensors()
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "$A <eos>", special_tokens=[("<eos>", 1)]
    )
    return {
        SIGLIP.weights: save(siglip | text),
        SIGLIP.tokenizer: tokenizer.to_str().encode(),
        DINO.weights: save(dino),
    }


def write_hub_cache(directory):
    for file, content in create_files().items():
        repository_directory = directory / f"models--{file.repository.replace('/', '--')}"
        for path, data in (
            ("refs/main", COMMIT.encode()),
            (f"snapshots/{COMMIT}/{file.name}", content),
        ):
            (repository_directory / path).parent.mkdir(parents=True, exist_ok=True)
            (repository_directory / path).write_bytes(data)

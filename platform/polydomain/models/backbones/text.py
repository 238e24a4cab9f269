"""Embed texts in a backbone's feature space. Only training does this: no model stores the tower."""

import html
import string
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from polydomain.models.backbones.towers import FOUNDATION_TOWERS, Tower

_HEAD_DIM = 64
_BATCH_SIZE = 32
_PUNCTUATION_TABLE = str.maketrans(dict.fromkeys(string.punctuation, "") | {"_": " "})


def has_text_encoder(backbone: str) -> bool:
    return backbone in FOUNDATION_TOWERS and FOUNDATION_TOWERS[backbone][0].tokenizer is not None


@torch.no_grad()
def embed_texts(backbone: str, texts: Sequence[str]) -> Tensor:
    """Return a unit vector for each text, which is zero in the columns of the other towers."""
    tower, *other_towers = FOUNDATION_TOWERS[backbone]
    weights = tower.read_tensors("text.")  # Only the token table's rows in use are read.
    token_ids = _tokenize(tower, texts, context_length=len(weights["positional_embedding"]))
    embeddings = torch.cat([_encode(weights, batch) for batch in token_ids.split(_BATCH_SIZE)])
    padding = sum(other.feature_dim for other in other_towers)
    return functional.pad(functional.normalize(embeddings), (0, padding))


def _encode(weights: Mapping[str, Tensor], token_ids: Tensor) -> Tensor:
    """SigLIP's text transformer, from open_clip's weights. That library takes seconds to import."""

    def normalize(name: str, inputs: Tensor) -> Tensor:
        scale, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
        return functional.layer_norm(inputs, scale.shape, scale, bias, eps=1e-6)

    def project(prefix: str, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, weights[f"{prefix}weight"], weights[f"{prefix}bias"])

    tokens = weights["token_embedding.weight"][token_ids] + weights["positional_embedding"]
    for index in range(sum(key.endswith(".ln_1.weight") for key in weights)):
        block = f"transformer.resblocks.{index}"
        projected = project(f"{block}.attn.in_proj_", normalize(f"{block}.ln_1", tokens))
        query, key, value = projected.unflatten(2, (3, -1, _HEAD_DIM)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value)
        tokens += project(f"{block}.attn.out_proj.", attended.transpose(1, 2).flatten(2))
        hidden = project(f"{block}.mlp.c_fc.", normalize(f"{block}.ln_2", tokens))
        tokens += project(f"{block}.mlp.c_proj.", functional.gelu(hidden, approximate="tanh"))
    return project("text_projection.", normalize("ln_final", tokens[:, -1]))


def _tokenize(tower: Tower, texts: Sequence[str], context_length: int) -> Tensor:
    from tokenizers import Tokenizer

    assert tower.tokenizer is not None
    tokenizer = Tokenizer.from_file(str(tower.tokenizer.fetch()))
    tokenizer.enable_truncation(context_length)
    tokenizer.enable_padding(length=context_length, pad_token="<pad>")
    return torch.tensor([tokenizer.encode(_canonicalize(text)).ids for text in texts])


def _canonicalize(text: str) -> str:
    """Return lowercase words without punctuation, as SigLIP was trained on."""
    from ftfy import fix_text

    unescaped = html.unescape(html.unescape(fix_text(text)))
    return " ".join(unescaped.translate(_PUNCTUATION_TABLE).lower().split())

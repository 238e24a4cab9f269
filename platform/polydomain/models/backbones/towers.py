"""The pretrained vision transformers that foundation backbones consist of."""

from dataclasses import dataclass

from safetensors import SafetensorError, safe_open
from torch import Tensor

from polydomain.errors import PolydomainError
from polydomain.models.backbones.hub import HubFile


@dataclass(frozen=True)
class Tower:
    timm_name: str
    patch_size: int
    feature_dim: int
    weights: HubFile
    key_prefix: str = ""
    """Of the vision transformer's tensors in `weights`."""
    tokenizer: HubFile | None = None
    """Set if `weights` also holds a text encoder."""

    def list_files(self) -> list[HubFile]:
        return [self.weights, self.tokenizer] if self.tokenizer else [self.weights]

    def read_tensors(self, key_prefix: str) -> dict[str, Tensor]:
        """Memory-map the tensors of `weights` whose keys start with `key_prefix`."""
        path = self.weights.fetch()
        try:
            with safe_open(path, "pt") as file:
                keys = [key for key in file.offset_keys() if key.startswith(key_prefix)]
                return {key.removeprefix(key_prefix): file.get_tensor(key) for key in keys}
        except SafetensorError as error:
            raise PolydomainError(
                f"The cached weights {path.resolve()} are damaged: {error}. Delete the file."
            ) from error


_SIGLIP2_REPOSITORY = "timm/ViT-B-16-SigLIP2"
_SIGLIP2 = Tower(
    "vit_base_patch16_siglip_224.v2_webli",
    patch_size=16,
    feature_dim=768,
    weights=HubFile(_SIGLIP2_REPOSITORY, "open_clip_model.safetensors"),
    key_prefix="visual.trunk.",
    tokenizer=HubFile(_SIGLIP2_REPOSITORY, "tokenizer.json"),
)
_DINOV2 = Tower(
    "vit_small_patch14_dinov2.lvd142m",
    patch_size=14,
    feature_dim=384,
    weights=HubFile("timm/vit_small_patch14_dinov2.lvd142m", "model.safetensors"),
)

# Images are decoded for the first tower. Only that one may have a text encoder.
FOUNDATION_TOWERS: dict[str, tuple[Tower, ...]] = {
    "siglip2+dinov2": (_SIGLIP2, _DINOV2),
    "siglip2": (_SIGLIP2,),
    "dinov2": (_DINOV2,),
}

"""A linear probe written plainly with timm and scikit-learn, on the default backbones.

python plain_probe.py train SOURCE TARGET MODEL    fit on SOURCE, and classify TARGET
python plain_probe.py predict TARGET MODEL
"""

import io
import sys

import joblib
import pyarrow.parquet as pq
import timm
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors import safe_open
from sklearn.linear_model import LogisticRegression
from torch.nn import functional
from torchvision.transforms.functional import normalize, to_tensor

IMAGE_SIZE = 224


def load_backbones() -> list:
    prefix = "visual.trunk."
    path = hf_hub_download("timm/ViT-B-16-SigLIP2", "open_clip_model.safetensors")
    siglip = timm.create_model("vit_base_patch16_siglip_224", num_classes=0)
    with safe_open(path, "pt") as file:
        siglip.load_state_dict({key: file.get_tensor(prefix + key) for key in siglip.state_dict()})
    dino = timm.create_model(
        "vit_small_patch14_dinov2.lvd142m", pretrained=True, num_classes=0, img_size=IMAGE_SIZE
    )
    return [siglip.eval(), dino.eval()]


@torch.inference_mode()
def embed_images(backbones: list, path: str) -> torch.Tensor:
    """In bf16 where polydomain uses it, so that precision does not decide the comparison."""
    parts = []
    for batch in pq.ParquetFile(path).iter_batches(32):
        images = [Image.open(io.BytesIO(cell["bytes"])) for cell in batch["image"].to_pylist()]
        pixels = torch.stack(
            [to_tensor(i.convert("RGB").resize((IMAGE_SIZE,) * 2)) for i in images]
        )
        with torch.autocast("cpu", enabled=torch.cpu._is_avx512_bf16_supported()):
            outputs = [
                model(normalize(pixels, model.pretrained_cfg["mean"], model.pretrained_cfg["std"]))
                for model in backbones
            ]
        parts.append(torch.cat([functional.normalize(output.float()) for output in outputs], 1))
    return torch.cat(parts)


if __name__ == "__main__":
    backbones, (*_, target, model_path) = load_backbones(), sys.argv
    if sys.argv[1] == "train":
        labels = pq.read_table(sys.argv[2])["label"].to_pylist()
        classifier = LogisticRegression(C=100, max_iter=300)
        joblib.dump(classifier.fit(embed_images(backbones, sys.argv[2]), labels), model_path)
    print(joblib.load(model_path).predict(embed_images(backbones, target)))

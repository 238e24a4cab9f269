"""Simulated scanner and camera effects."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageFilter

from polydomain.synthetic.designs import Color


@dataclass(frozen=True)
class CaptureProfile:
    """Parameters of one capture device. Each image is randomized around these values."""

    name: str
    background_color: Color = (235, 235, 235)  # visible around the card
    scale: float = 0.98  # card width as a fraction of the image width
    max_rotation_degrees: float = 1.0
    gain: tuple[float, float, float] = (1.0, 1.0, 1.0)  # exposure and white balance
    brightness_offset: float = 0.0  # added to every pixel, in grey levels
    shading: float = 0.03  # maximum fraction of brightness lost from the centre to an edge
    glare_opacity: float = 0.0  # at the centre of the reflection
    blur_radius: float = 0.0  # pixels
    noise_std: float = 1.5  # grey levels
    jpeg_quality: int = 90


FLATBED = CaptureProfile("flatbed")
DIM_PHONE = CaptureProfile(
    "dim-phone",
    background_color=(150, 132, 112),
    scale=0.95,
    max_rotation_degrees=3.0,
    gain=(0.58, 0.54, 0.48),
    shading=0.14,
    blur_radius=0.4,
    noise_std=3.5,
    jpeg_quality=75,
)
GLARE = CaptureProfile(
    "glare",
    background_color=(200, 200, 196),
    scale=0.96,
    max_rotation_degrees=2.0,
    gain=(0.62, 0.62, 0.6),
    brightness_offset=96,
    glare_opacity=0.4,
    jpeg_quality=85,
)
COLD_WEBCAM = CaptureProfile(
    "cold-webcam",
    background_color=(104, 110, 120),
    scale=0.94,
    max_rotation_degrees=2.5,
    gain=(0.72, 0.82, 0.88),
    brightness_offset=10,
    shading=0.1,
    blur_radius=0.9,
    noise_std=3.0,
    jpeg_quality=65,
)


def simulate_capture(card: Image.Image, profile: CaptureProfile, rng: np.random.Generator) -> bytes:
    """A JPEG of `card` as captured with `profile`, at the same size."""
    image = _apply_affine_transform(card, profile, rng)
    if profile.blur_radius:
        image = image.filter(ImageFilter.GaussianBlur(profile.blur_radius * rng.uniform(0.8, 1.2)))
    pixels = _apply_lighting(np.asarray(image, dtype=np.float32), profile, rng)
    pixels += profile.noise_std * rng.standard_normal(
        (card.height, card.width, 1), dtype=np.float32
    )
    buffer = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
        buffer, "JPEG", quality=profile.jpeg_quality
    )
    return buffer.getvalue()


def _apply_affine_transform(
    card: Image.Image, profile: CaptureProfile, rng: np.random.Generator
) -> Image.Image:
    """Randomly rotate, scale and translate `card` over `profile.background_color`."""
    angle = np.radians(rng.uniform(-profile.max_rotation_degrees, profile.max_rotation_degrees))
    scale = profile.scale * rng.uniform(0.98, 1.02)
    # Pillow expects the inverse transform, from output to input coordinates.
    inverse_matrix = (
        np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]) / scale
    )
    center = np.array(card.size) / 2
    offset = center - inverse_matrix @ center + rng.uniform(-1.5, 1.5, 2)
    return card.transform(
        card.size,
        Image.Transform.AFFINE,
        np.column_stack([inverse_matrix, offset]).ravel().tolist(),
        Image.Resampling.BILINEAR,
        fillcolor=profile.background_color,
    )


def _apply_lighting(
    pixels: np.ndarray, profile: CaptureProfile, rng: np.random.Generator
) -> np.ndarray:
    height, width, _ = pixels.shape
    y = np.linspace(-1, 1, height, dtype=np.float32)[:, None, None]
    x = np.linspace(-1, 1, width, dtype=np.float32)[None, :, None]
    gradient = profile.shading * (rng.uniform(-1, 1) * x + rng.uniform(-1, 1) * y)
    gain = np.array(profile.gain, dtype=np.float32) * rng.uniform(0.94, 1.04)
    pixels = pixels * gain * (1 + gradient) + profile.brightness_offset
    if profile.glare_opacity:
        squared_distance = (x - rng.uniform(-0.8, 0.8)) ** 2 + (y - rng.uniform(-0.8, 0.8)) ** 2
        pixels += (255 - pixels) * (profile.glare_opacity * np.exp(-squared_distance / 0.3))
    return pixels

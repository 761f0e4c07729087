"""How large a model's patch embeddings are, measured without data."""

import torch

from vitpe.models.vit import ViT

_IMAGES, _LONGEST_SIDE = 16, 224
# Photographs have about this brightness and contrast, and their three channels vary mostly together.
_BRIGHTNESS, _CONTRAST, _COLOUR = 0.45, 0.25, 0.3
# Their amplitude falls as this power of the frequency.
_FALL = 1.2


@torch.no_grad()
def patch_rms(model: ViT) -> float:
    """The root mean square of the embeddings of seeded noise with the spectrum of photographs."""
    height, width = (
        min(side, _LONGEST_SIDE // step * step or step) for side, step in zip(model.spec.size, model.patch, strict=True)
    )
    white = torch.randn(_IMAGES, 1 + model.channels, height, width, generator=torch.Generator().manual_seed(0))
    frequencies = torch.fft.fftfreq(height)[:, None].hypot(torch.fft.rfftfreq(width)).clamp_min(1 / max(height, width))
    pink = torch.fft.irfft2(torch.fft.rfft2(white) / frequencies**_FALL, (height, width))
    pixels = pink[:, :1] + _COLOUR * pink[:, 1:]
    pixels = 255 * (_BRIGHTNESS + _CONTRAST * pixels / pixels.std()).clamp(0, 1)
    # A copy, since a hybrid's stem in training mode would take the noise into its batch statistics.
    adapter = model.shallow_copy().eval().adapter
    images = model.spec.preprocessing.normalize(pixels.to(model.device))
    embeddings = adapter.embed_patches(images, model.grid_at((height, width)))
    return embeddings.float().square().mean().sqrt().item()

"""One adapter for each timm class that vitpe holds."""

from vitpe.models.adapter import Adapter
from vitpe.models.adapters.eva import EvaAdapter
from vitpe.models.adapters.naflex import NaFlexAdapter
from vitpe.models.adapters.vision_transformer import VisionTransformerAdapter

ADAPTERS: tuple[type[Adapter], ...] = (VisionTransformerAdapter, EvaAdapter, NaFlexAdapter)

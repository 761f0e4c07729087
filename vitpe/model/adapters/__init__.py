"""One adapter for each timm class that vitpe holds."""

from vitpe.model.adapter import Adapter
from vitpe.model.adapters.eva import EvaAdapter
from vitpe.model.adapters.naflex import NaFlexAdapter
from vitpe.model.adapters.vision_transformer import VisionTransformerAdapter

ADAPTERS: tuple[type[Adapter], ...] = (VisionTransformerAdapter, EvaAdapter, NaFlexAdapter)

"""What vitpe assumes of timm's `VisionTransformer`. With `blocks.py`, the only code that knows its attributes."""

from collections.abc import Mapping
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from timm.layers import PatchEmbed
from torch import Tensor, nn

from vitpe.errors import UserError
from vitpe.sizes import Size

# In the order in which timm puts them before the patches.
PREFIX_TOKENS = ("cls_token", "dist_token", "reg_token")


class _PositionIsElsewhere:
    """Stands where timm's `pos_embed` was. Every way through timm's own forward pass adds it to the tokens."""

    def __radd__(self, tokens: Tensor) -> NoReturn:
        raise UserError(
            "The backbone has no position of its own, so it would give wrong outputs. Call the model itself, or its "
            "forward_features. vitpe.to_timm(model) gives a plain timm model."
        )


class VisionTransformerAdapter:
    """Takes position out of `backbone`, and offers its other parts under vitpe's names."""

    def __init__(self, backbone: Any, has_position: bool) -> None:
        self.backbone = backbone
        del backbone.pos_embed
        backbone.pos_embed = _PositionIsElsewhere() if has_position else None
        # This turns off timm's check of the size, whose message would make a compiler specialise on each one.
        backbone.patch_embed.img_size = None
        self.width: int = backbone.embed_dim
        self.prefix: int = backbone.num_prefix_tokens
        # How many rows of the table belong to prefix tokens. In DeiT III and with registers, none do.
        self.prefix_rows = 0 if backbone.no_embed_class else self.prefix

    @property
    def blocks(self) -> Any:
        return self.backbone.blocks

    @property
    def patch_layer(self) -> Any:
        return self.backbone.patch_embed

    @property
    def patch(self) -> Size:
        return self.patch_layer.feat_ratio(as_scalar=False)

    @property
    def has_plain_patches(self) -> bool:
        return isinstance(self.patch_layer, PatchEmbed)

    @property
    def patch_kernel_size(self) -> int:
        """The weights that each patch is multiplied by. A hybrid's stem is not counted."""
        return sum(weight.numel() for weight in self.patch_layer.proj.parameters() if weight.ndim > 1)

    @property
    def drops_patches(self) -> bool:
        return not isinstance(self.backbone.patch_drop, nn.Identity)

    @property
    def head_reads_prefix_only(self) -> bool:
        return self.backbone.global_pool == "token" and self.backbone.attn_pool is None

    @property
    def recomputes(self) -> bool:
        return self.backbone.grad_checkpointing

    def set_grad_checkpointing(self, enable: bool) -> None:
        self.backbone.grad_checkpointing = enable

    def prefix_tokens(self) -> dict[str, Tensor]:
        return {name: token for name in PREFIX_TOKENS if (token := getattr(self.backbone, name, None)) is not None}

    def embed_patches(self, images: Tensor, grid: Size) -> Tensor:
        """`[N, patches, D]`. Compiled, it is a matrix product: a convolution would be compiled again for each size."""
        layer = self.patch_layer
        if torch.compiler.is_compiling() and type(layer) is PatchEmbed:
            cells = images.unflatten(3, (grid[1], layer.patch_size[1])).unflatten(2, (grid[0], layer.patch_size[0]))
            rows = cells.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)
            return layer.norm(F.linear(rows, layer.proj.weight.flatten(1), layer.proj.bias))
        patches = layer(images)
        return patches.flatten(1, 2) if patches.ndim == 4 else patches

    def before_blocks(self, tokens: Tensor) -> Tensor:
        return self.backbone.norm_pre(self.backbone.patch_drop(self.backbone.pos_drop(tokens)))

    def after_blocks(self, tokens: Tensor) -> Tensor:
        return self.backbone.norm(tokens)

    def head(self, tokens: Tensor, pre_logits: bool) -> Tensor:
        return self.backbone.forward_head(tokens, pre_logits=pre_logits)

    def load_head(self, state: Mapping[str, Tensor]) -> None:
        for head in classifiers(self.backbone):
            head.load_state_dict(state)

    def resize_patches(self, patch: Size) -> None:
        self.patch_layer.set_input_size(patch_size=patch)

    def start_mlps_at_unit_gain(self) -> None:
        for name, weight in self.blocks.named_parameters():
            if name.endswith("mlp.fc1.weight"):
                nn.init.kaiming_normal_(weight, nonlinearity="linear")

    def scale_attention(self, factor: float) -> None:
        """Multiply every attention logit. Parameters are replaced, so a model that shares them is safe."""
        layers = [layer for layer in self.blocks.modules() if hasattr(layer, "q_norm")]
        if not layers:
            raise UserError("This model has no attention layer into which a temperature can be folded.")
        for layer in layers:
            # A norm on the queries cancels any scale before it.
            if not isinstance(layer.q_norm, nn.Identity):
                _scale_rows(layer.q_norm, slice(None), factor)
            elif hasattr(layer, "qkv"):
                _scale_rows(layer.qkv, slice(layer.qkv.out_features // 3), factor)
            else:
                # A parallel block computes the MLP's input, then the queries, keys and values, in one layer.
                _scale_rows(layer.in_proj, slice(layer.in_split[0], layer.in_split[0] + layer.in_split[1]), factor)

    def describe_as(self, description: Mapping[str, Any]) -> None:
        """Replace timm's `pretrained_cfg`, whose address, licence and preprocessing are those of other weights."""
        layers = {key: self.backbone.pretrained_cfg.get(key) for key in ("first_conv", "classifier")}
        self.backbone.pretrained_cfg = self.backbone.default_cfg = {**description, **layers}


def classifiers(timm_model: Any) -> tuple[nn.Module, ...]:
    """A distilled DeiT has two."""
    found = timm_model.get_classifier()
    return found if isinstance(found, tuple) else (found,)


def _scale_rows(module: nn.Module, rows: slice, factor: float) -> None:
    for name in ("weight", "bias"):
        if (parameter := getattr(module, name, None)) is not None:
            scaled = parameter.detach().clone()
            scaled[rows] *= factor
            setattr(module, name, nn.Parameter(scaled))

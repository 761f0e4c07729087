"""Adapters, which give vitpe one interface to timm's ViT classes.

An adapter holds all that vitpe assumes about a backbone's attributes. Only `attention.py` also looks inside its
blocks. The adapter for `NaFlexVit` is in `naflex.py`.
"""

import inspect
import re
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from timm.layers import PatchDropoutWithIndices, PatchEmbed
from timm.models import VisionTransformer
from timm.models.eva import Eva
from torch import Tensor, nn

from vitpe.choices import CombineMode
from vitpe.errors import UserError
from vitpe.models.config import PositionKind
from vitpe.position.tables import PositionTable
from vitpe.sizes import Size, parse_size

# In the order in which timm puts them before the patches.
PREFIX_TOKENS = ("cls_token", "dist_token", "reg_token")
# A SwiGLU has two first matrices: one for its gate and one for its input.
_FIRST_MLP_WEIGHT = re.compile(r"mlp\.fc1(_g|_x)?\.weight$")


class PositionLayout(NamedTuple):
    """A stock timm model's patch size and position embedding. The fields mean what they do in `ModelSpec`."""

    patch: Size
    grid: Size | None
    position: PositionKind
    combine: CombineMode = "concat"
    method: str = "timm"


class RemovedPosEmbed:
    """A placeholder for timm's `pos_embed`, which raises if the backbone is run without vitpe's position.

    Every path through timm's forward pass either adds `pos_embed` or reads its shape.
    """

    def __radd__(self, tokens: object) -> NoReturn:
        self._refuse()

    @property
    def shape(self) -> NoReturn:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise UserError(
            "The backbone has no position of its own, so it would give wrong outputs. Call the model itself, or its "
            "forward_features. vitpe.to_timm(model) gives a plain timm model."
        )


class Adapter:
    """Base class of the adapters. It removes the backbone's position embedding, and exposes its other parts.

    A "stock" model is a plain timm model, which still has its table. A subclass overrides what its timm class does
    differently.

    Args:
        backbone: The timm model, which is changed in place.
        has_position: Whether vitpe supplies a table or a relative scheme, so that the backbone must not run alone.

    Attributes:
        timm_class: The class that this adapter is for.
        timm_modules: The modules of `timm.models` that register that class's architectures.
        plain_architecture: The architecture that stands in for a model of that class that has no name.
        reserved_args: The class's arguments that vitpe sets itself, each with a hint on what to do instead.
        backbone_args: Arguments that a backbone needs and a stock model does not.
        can_skip_init: Whether the class takes `weight_init="skip"`, for weights that are about to be loaded.
        keeps_aspect: Whether the table is stretched alike along both axes, to the grid's longer side.
        num_prefix_tokens: The number of class, distillation and register tokens.
        num_prefix_rows: How many rows of the table belong to those tokens. In DeiT III and with registers, none do.
    """

    timm_class: ClassVar[type[nn.Module]]
    timm_modules: ClassVar[tuple[str, ...]]
    plain_architecture: ClassVar[str]
    reserved_args: ClassVar[Mapping[str, str]] = {}
    backbone_args: ClassVar[Mapping[str, Any]] = {}
    can_skip_init: ClassVar[bool] = False
    keeps_aspect = False

    def __init__(self, backbone: Any, has_position: bool) -> None:
        self.backbone = backbone
        self.embed_dim: int = backbone.embed_dim
        self.num_prefix_tokens: int = backbone.num_prefix_tokens
        self._has_concat_head = False
        self.num_prefix_rows = self._remove_table(RemovedPosEmbed() if has_position else None)

    def _remove_table(self, placeholder: RemovedPosEmbed | None) -> int:
        """Replace the backbone's table by `placeholder`, and return how many prefix rows it had."""
        del self.backbone.pos_embed
        self.backbone.pos_embed = placeholder
        # This turns off timm's check of the image size, whose message would make a compiler specialise on each size.
        self.backbone.patch_embed.img_size = None
        return 0 if self.backbone.no_embed_class else self.num_prefix_tokens

    # Converting from and to stock models.

    @classmethod
    def accepted_args(cls) -> Collection[str]:
        """Return the names of the timm class's arguments."""
        return inspect.signature(cls.timm_class).parameters

    @classmethod
    def read_layout(cls, stock: Any) -> PositionLayout:
        """Read a stock model's patch size, grid and kind of table."""
        return PositionLayout(
            patch=stock.patch_embed.feat_ratio(as_scalar=False),
            grid=parse_size(stock.patch_embed.grid_size),
            position="none" if stock.pos_embed is None else "learned_1d",
        )

    @classmethod
    def table_from_stock(cls, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        """Pop the table from a stock model's state dict, and return it under a `PositionTable`'s keys."""
        if "pos_embed" not in state_dict:
            return {}
        return {"weight": state_dict.pop("pos_embed")}

    def stock_args(self, table: PositionTable | None, grid: Size) -> dict[str, Any]:
        """Return the plain arguments with which timm builds a stock model that holds `table` and runs on `grid`."""
        raise NotImplementedError

    def table_for_stock(self, stock: Any, table: PositionTable | None, grid: Size) -> dict[str, Tensor]:
        """Return the entries that `stock`'s state dict has and the backbone's lacks: `table`, resampled to `grid`."""
        if table is None:
            return {}
        return {"pos_embed": table(grid).detach()}

    def table_grid(self, grid: Size) -> Size:
        """Return the grid on which a table for `grid` is stored."""
        if self.keeps_aspect:
            return max(grid), max(grid)
        return grid

    # The backbone's parts.

    @property
    def blocks(self) -> Any:
        """The transformer blocks."""
        return self.backbone.blocks

    @property
    def num_heads(self) -> int:
        """The number of attention heads."""
        return count_attention_heads(self.backbone)

    @property
    def patch_layer(self) -> Any:
        """The patch embedding module."""
        return self.backbone.patch_embed

    @property
    def patch(self) -> Size:
        """The height and width of a patch, in pixels."""
        return self.patch_layer.feat_ratio(as_scalar=False)

    @property
    def has_plain_patches(self) -> bool:
        """Whether patches are embedded by one projection, without a hybrid's convolutional stem."""
        return isinstance(self.patch_layer, PatchEmbed)

    @property
    def patch_weight_numel(self) -> int:
        """The number of weights that each patch is multiplied by. A hybrid's stem is not counted."""
        return sum(weight.numel() for weight in self.patch_layer.proj.parameters() if weight.ndim > 1)

    @property
    def has_timm_patch_drop(self) -> bool:
        """Whether the backbone was built with `patch_drop_rate`."""
        return not isinstance(self.backbone.patch_drop, nn.Identity | None)

    @property
    def has_rotary(self) -> bool:
        """Whether the timm architecture has rotary position embeddings built in."""
        return getattr(self.backbone, "rope", None) is not None

    @property
    def head_reads_prefix_only(self) -> bool:
        """Whether the head ignores the patch tokens."""
        return self.backbone.global_pool == "token" and self.backbone.attn_pool is None and not self._has_concat_head

    @property
    def grad_checkpointing(self) -> bool:
        """Whether each block's activations are recomputed in the backward pass."""
        return self.backbone.grad_checkpointing

    @grad_checkpointing.setter
    def grad_checkpointing(self, enable: bool) -> None:
        self.backbone.grad_checkpointing = enable

    @property
    def global_pool(self) -> str:
        """timm's name for how the head pools the tokens. With "" it does not."""
        return self.backbone.global_pool

    @property
    def head_input_dim(self) -> int:
        """The width of the pooled features."""
        return 2 * self.embed_dim if self._has_concat_head else self.embed_dim

    def get_classifier(self) -> Any:
        """Return the classifier, or a distilled DeiT's two."""
        return self.backbone.get_classifier()

    def no_weight_decay(self) -> set[str]:
        """Return timm's names of the parameters that it does not decay."""
        return self.backbone.no_weight_decay()

    def stock_group_matcher(self, coarse: bool) -> dict[str, Any]:
        """Return timm's own `group_matcher`."""
        return self.backbone.group_matcher(coarse)

    def group_matcher(self) -> dict[str, Any]:
        """Return timm's `group_matcher`, but with the last norm in the head's group, as in MAE's and BEiT's code."""
        matcher = self.backbone.group_matcher()
        return matcher | {"blocks": matcher["blocks"][:1]}

    def prefix_tokens(self) -> dict[str, Tensor]:
        """Return the class, distillation and register tokens by name, in their order in the sequence."""
        return get_prefix_tokens(self.backbone)

    # The steps of a forward pass.

    def embed_patches(self, images: Tensor, grid: Size) -> Tensor:
        """Embed NCHW images as `[N, patches, D]`."""
        layer = self.patch_layer
        # A convolution would be compiled again for each size, and a matrix product is not.
        if torch.compiler.is_compiling() and type(layer) is PatchEmbed:
            patches = patchify(images, grid, layer.patch_size)
            return layer.norm(F.linear(patches, layer.proj.weight.flatten(1), layer.proj.bias))
        embeddings = layer(images)
        return embeddings.flatten(1, 2) if embeddings.ndim == 4 else embeddings

    def before_blocks(self, tokens: Tensor) -> Tensor:
        """Apply timm's layers between the position embedding and the first block: dropout, patch dropout and a norm."""
        tokens = self._pos_drop(tokens)
        patch_drop = self.backbone.patch_drop
        if isinstance(patch_drop, PatchDropoutWithIndices):
            tokens, _ = patch_drop(tokens)
        elif patch_drop is not None:
            tokens = patch_drop(tokens)
        return self.backbone.norm_pre(tokens)

    def _pos_drop(self, tokens: Tensor) -> Tensor:
        return self.backbone.pos_drop(tokens)

    def rope_embeddings(self, grid: Size, keep_indices: Tensor | None) -> Tensor | None:
        """Return each block's `rope` argument, or None if the architecture has no rotary positions.

        Call this once for a forward pass, because in training the result may be random.

        Returns:
            Sines and cosines, `[depth, N or 1, heads or 1, patches, 2 * head_dim]`, for all patches or for those at
            `keep_indices`.
        """
        if not self.has_rotary:
            return None
        rope = self.backbone.rope
        if hasattr(rope, "periods") and not torch.compiler.is_compiling():
            # DINOv3 makes its coordinates on the default device, and a copy from the host would wait for a GPU.
            # A compiler cannot enter this context.
            with rope.periods.device:
                embeddings = rope.get_embed(shape=grid)
        else:
            embeddings = rope.get_embed(shape=grid)
        # Only learned frequencies differ between blocks and heads.
        if embeddings.ndim != 4:
            embeddings = embeddings[None, None]
        embeddings = embeddings[:, None] if keep_indices is None else embeddings[:, :, keep_indices].transpose(1, 2)
        return embeddings.expand(len(self.blocks), -1, -1, -1, -1)

    def after_blocks(self, tokens: Tensor) -> Tensor:
        """Apply the norm that follows the last block."""
        return self.backbone.norm(tokens)

    def forward_head(self, tokens: Tensor, pre_logits: bool) -> Tensor:
        """Pool the tokens and, unless `pre_logits`, apply the classifier."""
        if not self._has_concat_head:
            return self.backbone.forward_head(tokens, pre_logits=pre_logits)
        features = torch.cat([tokens[:, 0], tokens[:, self.num_prefix_tokens :].mean(1)], dim=1)
        return features if pre_logits else self.backbone.head(features)

    # Changes to the backbone, in place.

    def use_concat_head(self, num_outputs: int) -> None:
        """Replace the head by one that reads the class token and the mean patch token, which timm has no pool for."""
        self._has_concat_head = True
        self.backbone.head = nn.Linear(2 * self.embed_dim, num_outputs)

    def reset_classifier(self, num_classes: int, global_pool: str | None) -> None:
        """Replace the head by a new linear layer, or by none, and change the pool unless `global_pool` is None."""
        old_num_classes = self.backbone.num_classes
        try:
            self.backbone.reset_classifier(num_classes, global_pool)
        except AssertionError as error:
            self.backbone.num_classes = old_num_classes
            raise UserError(f"This model cannot take global_pool='{global_pool}'. {error}") from error
        self._has_concat_head = False

    def prune(self, depth: int, prune_norm: bool, prune_head: bool) -> None:
        """Remove the blocks after the first `depth` and, if asked, the last norm, and the pool with the head."""
        self.backbone.prune_intermediate_layers([depth - 1], prune_norm=prune_norm, prune_head=prune_head)
        trim_rope(self.backbone)
        if prune_head:
            self._has_concat_head = False

    def set_distilled_training(self, enable: bool) -> None:
        """Choose whether a distilled DeiT returns the outputs of both heads in training, or their mean."""
        if hasattr(self.backbone, "set_distilled_training"):
            self.backbone.set_distilled_training(enable)
        elif enable:
            raise UserError("This model has no distillation token. Use one such as deit_tiny_distilled_patch16_224.")

    def load_head(self, state_dict: Mapping[str, Tensor]) -> None:
        """Load a linear layer's weights into each of the backbone's classifiers."""
        for head in get_classifiers(self.backbone):
            head.load_state_dict(state_dict)

    def resize_patch_embed(self, patch: Size) -> None:
        """Resample the patch projection's weights to another patch size."""
        self.patch_layer.set_input_size(patch_size=patch)

    def init_mlp_fan_in(self) -> None:
        """Initialise each MLP's first matrix with variance 1 / fan-in."""
        for name, weight in self.blocks.named_parameters():
            if _FIRST_MLP_WEIGHT.search(name):
                nn.init.kaiming_normal_(weight, nonlinearity="linear")

    def scale_attention(self, factor: float) -> None:
        """Multiply every attention logit by `factor`, by scaling the weights that make the queries.

        Those parameters are replaced, so a model that shares them is not changed.
        """
        layers = [layer for layer in self.blocks.modules() if hasattr(layer, "q_norm")]
        if not layers:
            raise UserError("This model has no attention layer into which a temperature can be folded.")
        for layer in layers:
            if not isinstance(layer.q_norm, nn.Identity):
                # A norm on the queries cancels any scale before it.
                _scale_parameters(layer.q_norm, factor)
            elif getattr(layer, "q_proj", None) is not None:
                _scale_parameters(layer.q_proj, factor)
            elif hasattr(layer, "qkv"):
                _scale_parameters(layer.qkv, factor, rows=slice(layer.qkv.out_features // 3))
                _scale_parameters(layer, factor, names=("q_bias",))
            else:
                # A parallel block computes the MLP's input, then the queries, keys and values, in one layer.
                mlp_dim, query_dim = layer.in_split[:2]
                _scale_parameters(layer.in_proj, factor, rows=slice(mlp_dim, mlp_dim + query_dim))

    def set_pretrained_cfg(self, config: Mapping[str, Any]) -> None:
        """Replace timm's `pretrained_cfg`, whose URL, licence and preprocessing are those of other weights."""
        layer_names = {key: self.backbone.pretrained_cfg.get(key) for key in ("first_conv", "classifier")}
        self.backbone.pretrained_cfg = {**config, **layer_names}
        self.backbone.default_cfg = self.backbone.pretrained_cfg


class VisionTransformerAdapter(Adapter):
    """The adapter for timm's `VisionTransformer`: ViT, DeiT, DINOv2, CLIP, SigLIP and the hybrids."""

    timm_class = VisionTransformer
    timm_modules = ("vision_transformer", "vision_transformer_hybrid", "deit", "vitamin")
    plain_architecture = "vit_base_patch16_224"
    can_skip_init = True

    def stock_args(self, table: PositionTable | None, grid: Size) -> dict[str, Any]:
        """Return the argument that turns timm's table on or off."""
        return {"pos_embed": "none" if table is None else "learn"}

    def table_for_stock(self, stock: Any, table: PositionTable | None, grid: Size) -> dict[str, Tensor]:
        """Return the table or, for a distilled DeiT, which cannot be built without one, a table of zeros."""
        if table is None and stock.pos_embed is not None:
            return {"pos_embed": torch.zeros_like(stock.pos_embed)}
        return super().table_for_stock(stock, table, grid)


class EvaAdapter(Adapter):
    """The adapter for timm's `Eva`: EVA-02, DINOv3 and Perception Encoder.

    Most of these have rotary positions, and some have no table.
    """

    timm_class = Eva
    timm_modules = ("eva",)
    plain_architecture = "eva_giant_patch14_224"
    reserved_args: ClassVar = {"use_abs_pos_emb": "Set model.position instead."}
    # Otherwise timm caches the rotary embeddings of one grid, and returns them for every other.
    backbone_args: ClassVar = {"dynamic_img_size": True}

    def stock_args(self, table: PositionTable | None, grid: Size) -> dict[str, Any]:
        """Return the argument that turns timm's table on or off."""
        return {"use_abs_pos_emb": table is not None}


def get_classifiers(timm_model: Any) -> tuple[nn.Module, ...]:
    """Return a timm model's classifier layers. A distilled DeiT has two."""
    classifier = timm_model.get_classifier()
    return classifier if isinstance(classifier, tuple) else (classifier,)


def trim_rope(timm_model: Any) -> None:
    """Remove the learned rotary frequencies of blocks that were pruned, which timm keeps but cannot load again."""
    rope: Any = getattr(timm_model, "rope", None)
    depth = len(timm_model.blocks)
    if getattr(rope, "depth", depth) > depth:
        rope.freqs = nn.Parameter(rope.freqs.detach()[:, :depth].clone(), rope.freqs.requires_grad)
        rope.depth = depth


def count_attention_heads(timm_model: Any) -> int:
    """Return the number of heads in a timm model's first attention layer."""
    return next(layer.num_heads for layer in timm_model.blocks.modules() if hasattr(layer, "num_heads"))


def get_prefix_tokens(module: nn.Module) -> dict[str, Tensor]:
    """Return those of `PREFIX_TOKENS` that `module` holds, by name."""
    return {name: getattr(module, name) for name in PREFIX_TOKENS if getattr(module, name, None) is not None}


def patchify(images: Tensor, grid: Size, patch: Size, channels_last: bool = False) -> Tensor:
    """Cut NCHW images into flat patches, `[N, patches, pixels * channels]`.

    Args:
        images: Images whose size is `grid` times `patch`.
        grid: The rows and columns of patches.
        patch: The height and width of a patch.
        channels_last: Flatten each patch as HWC, and not as CHW.
    """
    # [N, C, rows, patch height, columns, patch width]
    patches = images.unflatten(3, (grid[1], patch[1])).unflatten(2, (grid[0], patch[0]))
    order = (0, 2, 4, 3, 5, 1) if channels_last else (0, 2, 4, 1, 3, 5)
    return patches.permute(order).flatten(3).flatten(1, 2)


def _scale_parameters(
    module: nn.Module, factor: float, *, rows: slice = slice(None), names: tuple[str, ...] = ("weight", "bias")
) -> None:
    """Replace each named parameter that `module` has by a copy whose `rows` are multiplied by `factor`."""
    for name in names:
        parameter = getattr(module, name, None)
        if parameter is not None:
            scaled = parameter.detach().clone()
            scaled[rows] *= factor
            setattr(module, name, nn.Parameter(scaled))

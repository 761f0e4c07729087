"""What vitpe needs of a timm class. With `adapters/` and `blocks.py`, the only code that knows a backbone's insides."""

import inspect
import re
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from timm.layers import PatchDropoutWithIndices, PatchEmbed
from torch import Tensor, nn

from vitpe.errors import UserError
from vitpe.models.config import Position
from vitpe.models.rotary import rotations
from vitpe.position.tables import Combine, PositionTable
from vitpe.sizes import Size, parse_size

# In the order in which timm puts them before the patches.
PREFIX_TOKENS = ("cls_token", "dist_token", "reg_token")


class Layout(NamedTuple):
    """How a stock timm model cuts an image into patches and tells them apart. The names are `ModelSpec`'s."""

    patch: Size
    grid: Size | None
    position: Position
    combine: Combine = "concat"
    method: str = "timm"


class PositionIsElsewhere:
    """Stands where timm's `pos_embed` was. Every way through timm's own forward pass adds it or reads its shape."""

    def __radd__(self, tokens: object = None) -> NoReturn:
        raise UserError(
            "The backbone has no position of its own, so it would give wrong outputs. Call the model itself, or its "
            "forward_features. vitpe.to_timm(model) gives a plain timm model."
        )

    shape = property(__radd__)


class Adapter:
    """Takes the table out of `backbone`, and offers its other parts under vitpe's names.

    The methods here are those that timm's classes share. Its class methods speak of stock models, which keep a table.

    Attributes:
        modules: The files of `timm.models` that register the class's architectures.
        reserved_args: The class's arguments that vitpe sets itself, each with the cure.
        backbone_args: Those that a backbone needs and a stock model does not.
        can_skip_init: Whether it takes `weight_init="skip"`, for weights that are about to be loaded.
        prefix_rows: How many rows of the table belong to prefix tokens. In DeiT III and with registers, none do.
        keeps_aspect: Whether the table is stretched alike along both axes, to the grid's longer side.
    """

    timm_class: ClassVar[type[nn.Module]]
    modules: ClassVar[tuple[str, ...]]
    reserved_args: ClassVar[Mapping[str, str]] = {}
    backbone_args: ClassVar[Mapping[str, Any]] = {}
    can_skip_init: ClassVar[bool] = False
    keeps_aspect = False

    def __init__(self, backbone: Any, has_position: bool) -> None:
        self.backbone = backbone
        self.embed_dim: int = backbone.embed_dim
        self.prefix: int = backbone.num_prefix_tokens
        self._concats_mean_patch = False
        self.prefix_rows = self._take_table(PositionIsElsewhere() if has_position else None)

    def _take_table(self, stand_in: PositionIsElsewhere | None) -> int:
        """Gives the count of its prefix rows."""
        del self.backbone.pos_embed
        self.backbone.pos_embed = stand_in
        # This turns off timm's check of the size, whose message would make a compiler specialise on each one.
        self.backbone.patch_embed.img_size = None
        return 0 if self.backbone.no_embed_class else self.prefix

    @classmethod
    def accepted_args(cls) -> Collection[str]:
        return inspect.signature(cls.timm_class).parameters

    @classmethod
    def layout_of(cls, stock: Any) -> Layout:
        patch, grid = stock.patch_embed.feat_ratio(as_scalar=False), parse_size(stock.patch_embed.grid_size)
        return Layout(patch, grid, "none" if stock.pos_embed is None else "learned_1d")

    @classmethod
    def table_from_stock(cls, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Take the table out of a stock model's `state`. Gives it under a `PositionTable`'s keys."""
        return {"weight": state.pop("pos_embed")} if "pos_embed" in state else {}

    def stock_args(self, table: PositionTable | None, grid: Size) -> dict[str, Any]:
        """The plain arguments with which timm builds a stock model that holds `table` and runs on `grid`."""
        raise NotImplementedError

    def table_for_stock(self, stock: Any, table: PositionTable | None, grid: Size) -> dict[str, Tensor]:
        """What that model's state has, and the backbone's lacks."""
        return {} if table is None else {"pos_embed": table(grid).detach()}

    def table_grid(self, grid: Size) -> Size:
        """The grid on which a table for `grid` is stored."""
        return (max(grid), max(grid)) if self.keeps_aspect else grid

    @property
    def blocks(self) -> Any:
        return self.backbone.blocks

    @property
    def num_heads(self) -> int:
        return attention_heads(self.backbone)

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
        return not isinstance(self.backbone.patch_drop, nn.Identity | None)

    @property
    def has_rotary(self) -> bool:
        """Whether the architecture itself turns queries and keys by their places."""
        return getattr(self.backbone, "rope", None) is not None

    @property
    def head_reads_prefix_only(self) -> bool:
        return self.backbone.global_pool == "token" and self.backbone.attn_pool is None and not self._concats_mean_patch

    @property
    def recomputes(self) -> bool:
        return self.backbone.grad_checkpointing

    def set_grad_checkpointing(self, enable: bool) -> None:
        self.backbone.grad_checkpointing = enable

    def levels(self) -> dict[str, Any]:
        """timm's `group_matcher`, except that the last norm learns at the head's rate, as in MAE's and BEiT's code."""
        matcher = self.backbone.group_matcher()
        return matcher | {"blocks": matcher["blocks"][:1]}

    def prefix_tokens(self) -> dict[str, Tensor]:
        return prefix_tokens_of(self.backbone)

    def embed_patches(self, images: Tensor, grid: Size) -> Tensor:
        """`[N, patches, D]`. Compiled, it is a matrix product: a convolution would be compiled again for each size."""
        layer = self.patch_layer
        if torch.compiler.is_compiling() and type(layer) is PatchEmbed:
            rows = cut_patches(images, grid, layer.patch_size)
            return layer.norm(F.linear(rows, layer.proj.weight.flatten(1), layer.proj.bias))
        patches = layer(images)
        return patches.flatten(1, 2) if patches.ndim == 4 else patches

    def before_blocks(self, tokens: Tensor) -> Tensor:
        tokens, drop = self._drop_features(tokens), self.backbone.patch_drop
        if drop is not None:
            tokens = drop(tokens)[0] if isinstance(drop, PatchDropoutWithIndices) else drop(tokens)
        return self.backbone.norm_pre(tokens)

    def _drop_features(self, tokens: Tensor) -> Tensor:
        return self.backbone.pos_drop(tokens)

    def rotations(self, grid: Size, kept: Tensor | None) -> Tensor | None:
        """Each block's `rope` argument, if it takes one. Call it once for a pass: in training it may be random."""
        return rotations(self.backbone.rope, grid, kept, len(self.blocks)) if self.has_rotary else None

    def after_blocks(self, tokens: Tensor) -> Tensor:
        return self.backbone.norm(tokens)

    def concat_mean_patch(self, outputs: int) -> None:
        """Give the backbone a head that reads the class token and the mean patch, which timm has no pool for."""
        self._concats_mean_patch = True
        self.backbone.head = nn.Linear(2 * self.embed_dim, outputs)

    def head(self, tokens: Tensor, pre_logits: bool) -> Tensor:
        if not self._concats_mean_patch:
            return self.backbone.forward_head(tokens, pre_logits=pre_logits)
        features = torch.cat([tokens[:, 0], tokens[:, self.prefix :].mean(1)], dim=1)
        return features if pre_logits else self.backbone.head(features)

    def load_head(self, state: Mapping[str, Tensor]) -> None:
        for head in classifiers(self.backbone):
            head.load_state_dict(state)

    def resize_patches(self, patch: Size) -> None:
        self.patch_layer.set_input_size(patch_size=patch)

    def start_mlps_at_unit_gain(self) -> None:
        for name, weight in self.blocks.named_parameters():
            # A SwiGLU keeps its gate and its input apart.
            if re.search(r"mlp\.fc1(_g|_x)?\.weight$", name):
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
            elif getattr(layer, "q_proj", None) is not None:
                _scale_rows(layer.q_proj, slice(None), factor)
            elif hasattr(layer, "qkv"):
                _scale_rows(layer.qkv, slice(layer.qkv.out_features // 3), factor)
                _scale_rows(layer, slice(None), factor, names=("q_bias",))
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


def attention_heads(timm_model: Any) -> int:
    return next(layer.num_heads for layer in timm_model.blocks.modules() if hasattr(layer, "num_heads"))


def prefix_tokens_of(holder: nn.Module) -> dict[str, Tensor]:
    return {name: token for name in PREFIX_TOKENS if (token := getattr(holder, name, None)) is not None}


def cut_patches(images: Tensor, grid: Size, patch: Size, channels_last: bool = False) -> Tensor:
    """`[N, patches, pixels * channels]`."""
    cells = images.unflatten(3, (grid[1], patch[1])).unflatten(2, (grid[0], patch[0]))
    return cells.permute((0, 2, 4, 3, 5, 1) if channels_last else (0, 2, 4, 1, 3, 5)).flatten(3).flatten(1, 2)


def _scale_rows(module: nn.Module, rows: slice, factor: float, names: tuple[str, ...] = ("weight", "bias")) -> None:
    for name in names:
        if (parameter := getattr(module, name, None)) is not None:
            scaled = parameter.detach().clone()
            scaled[rows] *= factor
            setattr(module, name, nn.Parameter(scaled))

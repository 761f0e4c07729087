"""The adapter for timm's `NaFlexVit`, which keeps its patch projection, tokens and table in one `embeds` module."""

import copy
from collections.abc import Collection
from dataclasses import fields
from typing import Any, ClassVar

import torch.nn.functional as F
from timm.layers import resample_patch_embed
from timm.models.naflexvit import NaFlexVit, NaFlexVitCfg
from torch import Tensor, nn

from vitpe.errors import UserError
from vitpe.models.adapters import Adapter, PositionLayout, RemovedPosEmbed, get_prefix_tokens, patchify
from vitpe.position.tables import PositionTable
from vitpe.sizes import Size, parse_size

# timm's arguments that say how the table is resampled.
_INTERPOLATION_ARGS = ("pos_embed_interp_mode", "pos_embed_antialias", "pos_embed_align_corners")
# Their values for each of vitpe's methods that they can express.
_INTERPOLATION_VALUES = {
    "timm": ("bicubic", True, False),
    "bicubic": ("bicubic", False, False),
    "torchvision": ("bicubic", False, True),
    "bilinear_aa": ("bilinear", True, False),
    "bilinear": ("bilinear", False, False),
    "big_vision": ("bilinear", False, True),
}


class NaFlexAdapter(Adapter):
    """The adapter for timm's `NaFlexVit`: SigLIP 2 and RADIO.

    A stock `NaFlexVit` takes any size, so its resampling method is part of its architecture. Its table is stored as
    `[1, H, W, D]`, or as two factors, and has no prefix rows.
    """

    timm_class = NaFlexVit
    timm_modules = ("naflexvit",)
    plain_architecture = "naflexvit_base_patch16_gap"
    reserved_args: ClassVar = {
        "pos_embed_grid_size": "A new table is made for the model's size.",
        **dict.fromkeys(_INTERPOLATION_ARGS, "A command's method says how the table is resampled."),
    }

    def _remove_table(self, placeholder: RemovedPosEmbed | None) -> int:
        embeds = self.backbone.embeds
        del embeds.pos_embed
        embeds.pos_embed = placeholder
        embeds.pos_embed_type = "none" if placeholder is None else "learned"
        embeds.pos_embed_y = None
        embeds.pos_embed_x = None
        self.keeps_aspect = embeds.pos_embed_ar_preserving
        return 0

    @classmethod
    def accepted_args(cls) -> Collection[str]:
        """Return the fields of `NaFlexVitCfg`, through which timm passes a model's arguments."""
        return [field.name for field in fields(NaFlexVitCfg)]

    @classmethod
    def read_layout(cls, stock: Any) -> PositionLayout:
        """Read a stock model's patch size, grid, kind of table and resampling method."""
        embeds = stock.embeds
        patch = parse_size(embeds.patch_size)
        if embeds.pos_embed_type == "none":
            return PositionLayout(patch, grid=None, position="none")
        grid = parse_size(embeds.pos_embed_grid_size)
        if embeds.pos_embed_type == "factorized":
            if embeds.pos_embed_ar_preserving and grid[0] != grid[1]:
                raise UserError("vitpe holds a NaFlexVit's factorized, aspect-preserving table only on a square grid.")
            return PositionLayout(patch, grid, position="learned_2d", combine="sum", method="bilinear")
        return PositionLayout(patch, grid, position="learned_1d", method=_resampling_method(embeds))

    @classmethod
    def table_from_stock(cls, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        """Pop the table, or its two factors, from a stock model's state dict."""
        if "embeds.pos_embed_y" in state_dict and "embeds.pos_embed_x" in state_dict:
            return {"rows": state_dict.pop("embeds.pos_embed_y")[0], "columns": state_dict.pop("embeds.pos_embed_x")[0]}
        if "embeds.pos_embed" in state_dict:
            return {"weight": state_dict.pop("embeds.pos_embed").flatten(1, 2)}
        return {}

    def stock_args(self, table: PositionTable | None, grid: Size) -> dict[str, Any]:
        """Return the arguments that set a stock model's table, its grid and its resampling method."""
        if table is None:
            return {"pos_embed": "none"}
        args: dict[str, Any] = {"pos_embed": "learned", "pos_embed_grid_size": list(self._stock_grid(table, grid))}
        # Given the table's resampling method, the stock model agrees with this one at other sizes too.
        if table.method in _INTERPOLATION_VALUES:
            args.update(zip(_INTERPOLATION_ARGS, _INTERPOLATION_VALUES[table.method], strict=True))
        return args

    def table_for_stock(self, stock: Any, table: PositionTable | None, grid: Size) -> dict[str, Tensor]:
        """Return the table as a stock model stores it, `[1, H, W, D]`."""
        if table is None:
            return {}
        stock_grid = self._stock_grid(table, grid)
        return {"embeds.pos_embed": table(stock_grid).detach().unflatten(1, stock_grid)}

    def _stock_grid(self, table: PositionTable, grid: Size) -> Size:
        """Return the grid on which a stock model that runs on `grid` stores `table`."""
        return grid if grid == table.grid else self.table_grid(grid)

    @property
    def patch_layer(self) -> Any:
        """The `embeds` module."""
        return self.backbone.embeds

    @property
    def has_plain_patches(self) -> bool:
        """True, because no `NaFlexVit` has a convolutional stem."""
        return True

    @property
    def _patches_are_channels_last(self) -> bool:
        return self.patch_layer.is_linear and self.patch_layer.channels_last

    def group_matcher(self) -> dict[str, Any]:
        """Return the groups, with `embeds` and the norm after it as the stem."""
        return super().group_matcher() | {"stem": "^embeds|^norm_pre"}

    def prefix_tokens(self) -> dict[str, Tensor]:
        """Return the class and register tokens, which `embeds` holds."""
        return get_prefix_tokens(self.patch_layer)

    def embed_patches(self, images: Tensor, grid: Size) -> Tensor:
        """Embed NCHW images by a matrix product, whether the projection is linear or a convolution."""
        layer = self.patch_layer
        patches = patchify(images, grid, self.patch, channels_last=self._patches_are_channels_last)
        if layer.is_linear:
            return layer.norm(layer.proj(patches))
        return layer.norm(F.linear(patches, layer.proj.weight.flatten(1), layer.proj.bias))

    def _pos_drop(self, tokens: Tensor) -> Tensor:
        return self.patch_layer.pos_drop(tokens)

    def resize_patch_embed(self, patch: Size) -> None:
        """Replace the patch projection by a copy that is resampled to another patch size."""
        layer = self.patch_layer
        proj = copy.deepcopy(layer.proj)

        # timm resamples a convolution's weight, [D, C, H, W].
        weight = proj.weight.detach().flatten(1)
        if self._patches_are_channels_last:
            weight = weight.unflatten(1, (*self.patch, -1)).movedim(3, 1)
            weight = resample_patch_embed(weight, patch).movedim(1, 3)
        else:
            weight = resample_patch_embed(weight.unflatten(1, (-1, *self.patch)), patch)

        if layer.is_linear:
            weight = weight.flatten(1)
            proj.in_features = weight.shape[1]
        else:
            proj.kernel_size = patch
            proj.stride = patch
        proj.weight = nn.Parameter(weight.contiguous(), requires_grad=proj.weight.requires_grad)
        layer.proj = proj
        layer.patch_size = patch


def _resampling_method(embeds: Any) -> str:
    """Return vitpe's name for the method by which a stock model's `embeds` resamples its table."""
    values = tuple(getattr(embeds, name) for name in _INTERPOLATION_ARGS)
    for method, method_values in _INTERPOLATION_VALUES.items():
        if values == method_values:
            return method
    settings = ", ".join(f"{name} {value}" for name, value in zip(_INTERPOLATION_ARGS, values, strict=True))
    raise UserError(f"This NaFlexVit resamples its table with {settings}. vitpe has no convention that does the same.")

"""timm's `NaFlexVit`: SigLIP 2 and RADIO. It takes any size, by a convention that is part of its architecture."""

import copy
from collections.abc import Collection
from dataclasses import fields
from typing import Any, ClassVar

import torch.nn.functional as F
from timm.layers import resample_patch_embed
from timm.models.naflexvit import NaFlexVit, NaFlexVitCfg
from torch import Tensor, nn

from vitpe.errors import UserError
from vitpe.models.adapter import Adapter, Layout, PositionIsElsewhere, cut_patches, prefix_tokens_of
from vitpe.position.tables import PositionTable
from vitpe.sizes import Size, parse_size

_KERNEL_ARGS = ("pos_embed_interp_mode", "pos_embed_antialias", "pos_embed_align_corners")
# Those arguments' values for each of vitpe's conventions that they can say.
_KERNELS = {
    "timm": ("bicubic", True, False),
    "bicubic": ("bicubic", False, False),
    "torchvision": ("bicubic", False, True),
    "bilinear_aa": ("bilinear", True, False),
    "bilinear": ("bilinear", False, False),
    "big_vision": ("bilinear", False, True),
}


class NaFlexAdapter(Adapter):
    timm_class = NaFlexVit
    modules = ("naflexvit",)
    reserved_args: ClassVar = {
        "pos_embed_grid_size": "A new table is made for the model's size.",
        **dict.fromkeys(_KERNEL_ARGS, "A command's method says how the table is resampled."),
    }

    def _take_table(self, stand_in: PositionIsElsewhere | None) -> int:
        embeds = self.backbone.embeds
        del embeds.pos_embed
        embeds.pos_embed, embeds.pos_embed_type = stand_in, "none" if stand_in is None else "learned"
        embeds.pos_embed_y = embeds.pos_embed_x = None
        self.keeps_aspect = embeds.pos_embed_ar_preserving
        return 0

    @classmethod
    def accepted_args(cls) -> Collection[str]:
        return [field.name for field in fields(NaFlexVitCfg)]

    @classmethod
    def layout_of(cls, stock: Any) -> Layout:
        embeds, patch = stock.embeds, parse_size(stock.embeds.patch_size)
        if embeds.pos_embed_type == "none":
            return Layout(patch, None, "none")
        grid = parse_size(embeds.pos_embed_grid_size)
        if embeds.pos_embed_type == "factorized":
            if embeds.pos_embed_ar_preserving and grid[0] != grid[1]:
                raise UserError("vitpe holds a NaFlexVit's factorized, aspect-preserving table only on a square grid.")
            return Layout(patch, grid, "learned_2d", "sum", "bilinear")
        kernel = tuple(getattr(embeds, key) for key in _KERNEL_ARGS)
        for method, known in _KERNELS.items():
            if kernel == known:
                return Layout(patch, grid, "learned_1d", method=method)
        said = ", ".join(f"{key} {value}" for key, value in zip(_KERNEL_ARGS, kernel, strict=True))
        raise UserError(f"This NaFlexVit resamples its table with {said}. vitpe has no convention that does the same.")

    @classmethod
    def table_from_stock(cls, state: dict[str, Tensor]) -> dict[str, Tensor]:
        if "embeds.pos_embed_y" in state and "embeds.pos_embed_x" in state:
            return {"rows": state.pop("embeds.pos_embed_y")[0], "columns": state.pop("embeds.pos_embed_x")[0]}
        return {"weight": state.pop("embeds.pos_embed").flatten(1, 2)} if "embeds.pos_embed" in state else {}

    def stock_args(self, table: PositionTable | None, grid: Size) -> dict[str, Any]:
        if table is None:
            return {"pos_embed": "none"}
        # With the model's own kernel, the stock model agrees with it at other sizes too.
        kernel = dict(zip(_KERNEL_ARGS, _KERNELS.get(table.method, ()), strict=False))
        return {"pos_embed": "learned", "pos_embed_grid_size": list(self._stock_grid(table, grid)), **kernel}

    def table_for_stock(self, stock: Any, table: PositionTable | None, grid: Size) -> dict[str, Tensor]:
        if table is None:
            return {}
        grid = self._stock_grid(table, grid)
        return {"embeds.pos_embed": table(grid).detach().unflatten(1, grid)}

    def _stock_grid(self, table: PositionTable, grid: Size) -> Size:
        return grid if grid == table.grid else self.table_grid(grid)

    @property
    def patch_layer(self) -> Any:
        return self.backbone.embeds

    @property
    def has_plain_patches(self) -> bool:
        return True

    def levels(self) -> dict[str, Any]:
        return super().levels() | {"stem": "^embeds|^norm_pre"}

    def prefix_tokens(self) -> dict[str, Tensor]:
        return prefix_tokens_of(self.patch_layer)

    def embed_patches(self, images: Tensor, grid: Size) -> Tensor:
        layer = self.patch_layer
        rows = cut_patches(images, grid, self.patch, layer.is_linear and layer.channels_last)
        if layer.is_linear:
            return layer.norm(layer.proj(rows))
        return layer.norm(F.linear(rows, layer.proj.weight.flatten(1), layer.proj.bias))

    def _drop_features(self, tokens: Tensor) -> Tensor:
        return self.patch_layer.pos_drop(tokens)

    def resize_patches(self, patch: Size) -> None:
        layer = self.patch_layer
        proj, channels_last = copy.deepcopy(layer.proj), layer.is_linear and layer.channels_last
        kernel = proj.weight.detach().flatten(1)
        if channels_last:
            kernel = resample_patch_embed(kernel.unflatten(1, (*self.patch, -1)).movedim(3, 1), patch).movedim(1, 3)
        else:
            kernel = resample_patch_embed(kernel.unflatten(1, (-1, *self.patch)), patch)
        if layer.is_linear:
            kernel, proj.in_features = kernel.flatten(1), kernel[0].numel()
        else:
            proj.kernel_size = proj.stride = patch
        proj.weight = nn.Parameter(kernel.contiguous(), proj.weight.requires_grad)
        layer.proj, layer.patch_size = proj, patch

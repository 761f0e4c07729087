"""timm's `Eva`: EVA-02, DINOv3 and Perception Encoder. Most have rotary positions, and some have no table."""

from typing import Any, ClassVar

from timm.models.eva import Eva

from vitpe.models.adapter import Adapter
from vitpe.position.tables import PositionTable
from vitpe.sizes import Size


class EvaAdapter(Adapter):
    timm_class = Eva
    modules = ("eva",)
    reserved_args: ClassVar = {"use_abs_pos_emb": "Set model.position instead."}
    # Otherwise timm keeps the rotations of one grid, and gives them for every other.
    backbone_args: ClassVar = {"dynamic_img_size": True}

    def stock_args(self, table: PositionTable | None, grid: Size) -> dict[str, Any]:
        return {"use_abs_pos_emb": table is not None}

"""Any SOURCE's tables, for `vitpe inspect`. The blocks' weights are counted, and never read."""

from vitpe.analysis.profile import StoredTable
from vitpe.analysis.sequence_reader import LAYOUTS, read_sequence_tables, refuse_without_table
from vitpe.checkpoints.folder import Folder
from vitpe.checkpoints.load import locate_source, read_source, reporting_damage
from vitpe.checkpoints.source import Source
from vitpe.checkpoints.transformers_reader import VISION_TYPES
from vitpe.errors import UserError
from vitpe.models.config import Architecture
from vitpe.models.patch_scale import patch_rms
from vitpe.position import LearnedTable1D, LearnedTable2D
from vitpe.sizes import Size


def read_tables(name: str, architecture: Architecture) -> tuple[list[StoredTable], Size | None]:
    """The tables, with the main one first, and a vision model's patch."""
    place = locate_source(name, architecture)
    kind = place.config.get("model_type") if isinstance(place, Folder) else None
    if isinstance(place, Folder) and kind is not None and kind not in VISION_TYPES:
        refuse_without_table(place.home, place.config)
        if kind not in LAYOUTS:
            raise UserError(
                f"{name} is a '{kind}' model. It has no absolute position table, or one in a layout that vitpe does "
                f"not know. It reads timm's ViTs, and transformers' {', '.join([*VISION_TYPES, *LAYOUTS])}."
            )
        with reporting_damage(name):
            return read_sequence_tables(place.home, place.config), None
    source = read_source(name, architecture, without_blocks=True)
    return [_vision_table(source)], source.model.patch


def _vision_table(source: Source) -> StoredTable:
    model, table = source.model, source.model.position
    if table is None:
        raise UserError(f"{source.name} has no absolute position table to inspect: {model.why_no_table}.")
    parameters = sum(parameter.numel() for parameter in table.parameters())
    settings = source.recipe["model"] if source.recipe else {}
    initial = settings.get("table_scale") or 0.02
    if settings.get("table_init") == "sincos":
        initial = LearnedTable1D(table.grid, table.dim, init="sincos")()[0].detach().unflatten(0, table.grid)
    return StoredTable(
        name=model.spec.position,
        rows=table.baked()[0].detach().float(),
        grid=table.grid,
        prefix=table.prefix,
        parameters=parameters,
        model_parameters=sum(parameter.numel() for parameter in model.parameters()),
        token_rms=patch_rms(model),
        initial=initial if parameters else None,
        factors=(table.rows.detach(), table.columns.detach()) if isinstance(table, LearnedTable2D) else None,
    )

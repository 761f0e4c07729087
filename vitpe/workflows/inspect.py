"""`vitpe inspect`: what a table has learned."""

import re
from pathlib import Path

from vitpe.analysis.profile import Inspection, inspect_table
from vitpe.checkpoints.stored_tables import read_tables
from vitpe.errors import UserError
from vitpe.folders import claim_folder, short_name
from vitpe.model.config import Architecture
from vitpe.private_paths import shareable_name
from vitpe.report.table_files import FILES, write_inspection
from vitpe.run_folder import unused_folder
from vitpe.settings import Settings, build
from vitpe.sizes import Size, SizeLike, parse_size, patch_grid

# Resampling back from a new length takes a square matrix of it.
_LONGEST_AXIS = 8_192


def inspect(
    source: str, *, out: str | None = None, size: SizeLike | None = None, model: Settings | None = None
) -> tuple[list[Inspection], Path]:
    with claim_folder(out or unused_folder(f"reports/{short_name(source)}_table"), FILES) as folder:
        tables, patch = read_tables(source, build(Architecture, model or {}))
        for table in tables:
            if not table.rows.isfinite().all():
                raise UserError(f"{table.name} in {source} holds values that are not finite. The weights are damaged.")
        grid = None if size is None else _new_grid(size, patch)
        inspections = [inspect_table(table, grid if table is tables[0] else None) for table in tables]
        write_inspection(shareable_name(source), inspections, folder)
    return inspections, folder


def _new_grid(size: SizeLike, patch: Size | None) -> tuple[int, ...]:
    if patch is None and not re.fullmatch(r"\s*[1-9]\d{0,8}\s*", str(size)):
        raise UserError(f"For a sequence, --size is one length, such as 2048, not '{size}'.")
    grid = (int(str(size)),) if patch is None else patch_grid(parse_size(size), patch)
    if max(grid) > _LONGEST_AXIS:
        raise UserError(f"--size {size} gives {max(grid):,} rows along one axis, and the limit is {_LONGEST_AXIS:,}.")
    return grid

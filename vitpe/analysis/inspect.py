"""`vitpe inspect`: what a table has learned."""

import re
from pathlib import Path

from vitpe.analysis.profile import Inspection, inspect_table
from vitpe.analysis.stored_tables import read_tables
from vitpe.analysis.table_files import FILES, write_inspection
from vitpe.errors import UserError
from vitpe.models.config import Architecture
from vitpe.sizes import Size, SizeLike, parse_size, patch_grid
from vitpe.utils.atomic import unused_folder
from vitpe.utils.private_paths import shareable_name
from vitpe.utils.run_folder import lock_dir, short_name
from vitpe.utils.settings import Settings, build_config

# Resampling back from a new length takes a square matrix of it.
_LONGEST_AXIS = 8_192


def inspect(
    source: str, *, out: str | None = None, size: SizeLike | None = None, model: Settings | None = None
) -> tuple[list[Inspection], Path]:
    with lock_dir(out or unused_folder(f"reports/{short_name(source)}_table"), FILES) as folder:
        tables, patch = read_tables(source, build_config(Architecture, model or {}))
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

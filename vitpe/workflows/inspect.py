"""`vitpe inspect`: what a table has learned."""

import re
from pathlib import Path

from vitpe.analysis.profile import Inspection, inspect_table
from vitpe.checkpoints.stored_tables import read_tables
from vitpe.errors import UserError
from vitpe.model.config import Architecture
from vitpe.report.table_files import FILES, write_inspection
from vitpe.sizes import MAX_TOKENS, Size, SizeLike, parse_size, patch_grid
from vitpe.workflows.folders import free_folder, short_name
from vitpe.workflows.settings import Settings, build


def inspect(
    source: str, *, out: str | None = None, size: SizeLike | None = None, model: Settings | None = None
) -> tuple[list[Inspection], Path]:
    folder = free_folder(out, f"reports/{short_name(source)}_table", FILES)
    tables, patch = read_tables(source, build(Architecture, model or {}))
    for table in tables:
        if not table.rows.isfinite().all():
            raise UserError(f"{table.name} in {source} holds values that are not finite. The weights are damaged.")
    grid = None if size is None else _new_grid(size, patch)
    inspections = [inspect_table(table, grid if table is tables[0] else None) for table in tables]
    write_inspection(source, inspections, folder)
    return inspections, folder


def _new_grid(size: SizeLike, patch: Size | None) -> tuple[int, ...]:
    if patch is not None:
        return patch_grid(parse_size(size), patch)
    if not re.fullmatch(r"\s*[1-9]\d{0,8}\s*", str(size)) or int(str(size)) > MAX_TOKENS:
        raise UserError(f"For a sequence, --size is one length from 1 to {MAX_TOKENS:,}, such as 2048, not '{size}'.")
    return (int(str(size)),)

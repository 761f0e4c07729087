"""table.json and its page."""

import json
from dataclasses import asdict
from pathlib import Path

from vitpe.analysis import table_plots, table_words
from vitpe.analysis.profile import FORMAT, Inspection
from vitpe.choices import METHOD_DESCRIPTIONS
from vitpe.report.page import write_page
from vitpe.utils.atomic import atomic_dir, write_atomically

FILES = ("table.json", "report.html")


def write_inspection(source: str, inspections: list[Inspection], folder: Path) -> None:
    main, *others = (asdict(inspection.profile) for inspection in inspections)
    content = {"format": FORMAT, "source": source} | main | {"other_tables": others}
    values = {"inspections": inspections, "words": table_words, "draw": table_plots, "meanings": METHOD_DESCRIPTIONS}
    with atomic_dir(folder, last=FILES[0]) as stage:
        write_atomically(stage / FILES[0], json.dumps(content, indent=2, allow_nan=False) + "\n")
        write_page(stage / FILES[1], "table", source=source, **values)

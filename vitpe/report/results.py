"""A sweep as its user holds it."""

import html
import os
from collections.abc import Sequence
from pathlib import Path

from vitpe.folders import free_folder
from vitpe.report import layout
from vitpe.report.files import FILES, mistakes_of, sweep_page, write_results
from vitpe.report.page import Plot
from vitpe.report.pictures import CloseLook
from vitpe.report.terminal import results_text
from vitpe.transfer.results import SweepResults
from vitpe.transfer.scores import Outcome


class Results(SweepResults):
    """Scores across sizes and methods. Its fields, and those of each of its `rows`, are those of results.json.

    Printed, it is the table that `vitpe eval` shows. In a notebook, it is the whole report.
    """

    training_plots: Sequence[Plot] = ()
    close_look: CloseLook | None = None
    native_outcome: Outcome

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write report.html, results.json and the CSV files. A folder that holds results already is refused."""
        free = free_folder(Path(folder), FILES)
        write_results(self, free, self.training_plots, self.close_look)
        return free

    def __str__(self) -> str:
        mistakes = mistakes_of(self, self.close_look)
        return results_text(self, [mistakes.headline()] if mistakes and mistakes.wrong else [])

    def __repr__(self) -> str:
        return f"<Results: {len(self.rows)} rows on {layout.scope(self)}. {' '.join(self.recommendation[:1])}>"

    def _repr_html_(self) -> str:
        # In a frame, so that the page's styles and the notebook's leave each other alone.
        page = html.escape(sweep_page(self, self.training_plots, self.close_look))
        return f'<iframe sandbox srcdoc="{page}" style="width: 100%; height: 44rem; border: 0"></iframe>'

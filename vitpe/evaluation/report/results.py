"""A sweep as its user holds it."""

import dataclasses
import html
import os
from collections.abc import Sequence
from pathlib import Path

from vitpe.evaluation.intervals import Outcome
from vitpe.evaluation.report import layout
from vitpe.evaluation.report.files import FILES, mistakes_of, sweep_page, write_results
from vitpe.evaluation.report.pictures import ErrorAnalysis
from vitpe.evaluation.report.terminal import results_text
from vitpe.evaluation.results import SweepResults
from vitpe.report.page import Plot
from vitpe.utils import distributed
from vitpe.utils.private_paths import PrivatePaths
from vitpe.utils.run_folder import lock_dir


class Results(SweepResults):
    """Scores across sizes and methods. Its fields, and those of each of its `rows`, are those of results.json.

    Printed, it is the table that `vitpe eval` shows. In a notebook, it is the whole report.
    """

    training_plots: Sequence[Plot] = ()
    close_look: ErrorAnalysis | None = None
    native_outcome: Outcome
    paths = PrivatePaths()

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write report.html, results.json and the CSV files. A folder that holds results already is refused."""
        with lock_dir(folder, FILES) as claimed:
            distributed.run_on_rank_zero(lambda: self.write_into(claimed))
        return claimed

    def write_into(self, folder: Path, replace: bool = False) -> None:
        """Write the files into a folder that the job has claimed."""
        write_results(self._shareable(), folder, self.training_plots, self.close_look, replace)

    def _shareable(self) -> SweepResults:
        """Return the results with no path of the user's in their text. The other fields never hold one."""
        return dataclasses.replace(
            self,
            notes=list(map(self.paths.hide, self.notes)),
            unreadable=list(map(self.paths.hide, self.unreadable)),
            recommendation=list(map(self.paths.hide, self.recommendation)),
        )

    def __str__(self) -> str:
        mistakes = mistakes_of(self, self.close_look)
        return results_text(self, [mistakes.headline()] if mistakes and mistakes.wrong else [])

    def __repr__(self) -> str:
        return f"<Results: {len(self.rows)} rows on {layout.scope(self)}. {' '.join(self.recommendation[:1])}>"

    def _repr_html_(self) -> str:
        # In a frame, so that the page's styles and the notebook's leave each other alone.
        page = html.escape(sweep_page(self._shareable(), self.training_plots, self.close_look))
        return f'<iframe sandbox srcdoc="{page}" style="width: 100%; height: 44rem; border: 0"></iframe>'

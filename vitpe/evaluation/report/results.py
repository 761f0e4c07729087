"""`Results`, a sweep as its user holds it, and the files that it saves."""

import dataclasses
import html
import json
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from vitpe.choices import METHOD_DESCRIPTIONS
from vitpe.evaluation.error_analysis import ErrorAnalysis
from vitpe.evaluation.intervals import Outcome
from vitpe.evaluation.report import summary
from vitpe.evaluation.report.mistakes import MistakeReport, class_csv_rows, image_csv_rows
from vitpe.evaluation.results import (
    FORMAT,
    Row,
    SweepResults,
    has_native_cost,
    is_probe_sweep,
    list_sizes,
    list_sources,
)
from vitpe.evaluation.selection import SignificanceTest
from vitpe.preprocessing import Preprocessing
from vitpe.report.page import Plot, render_page
from vitpe.report.text import write_csv
from vitpe.sizes import format_size
from vitpe.utils import distributed
from vitpe.utils.atomic import atomic_dir, write_atomically
from vitpe.utils.console import printable
from vitpe.utils.private_paths import PathRedactor
from vitpe.utils.run_folder import lock_dir

_RESULTS_JSON = "results.json"
_RESULTS_CSV = "results.csv"
_REPORT_HTML = "report.html"
_PREDICTIONS_CSV = "predictions.csv"
_PER_CLASS_CSV = "per_class.csv"
RESULT_FILES = (_RESULTS_JSON, _RESULTS_CSV, _REPORT_HTML, _PREDICTIONS_CSV, _PER_CLASS_CSV)


class Results(SweepResults):
    """Scores across sizes and methods. Its fields, and those of each of its `rows`, are those of results.json.

    Printed, it is the table that `vitpe eval` shows. In a notebook, it is the whole report.
    """

    # These are not dataclass fields, and so they stay out of results.json.
    training_plots: Sequence[Plot] = ()
    error_analysis: ErrorAnalysis | None = None
    native_outcome: Outcome
    paths = PathRedactor()

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write report.html, results.json and the CSV files. A folder that holds results already is refused."""
        with lock_dir(folder, RESULT_FILES) as locked_folder:
            distributed.run_on_rank_zero(lambda: self.write_into(locked_folder))
        return locked_folder

    def write_into(self, folder: Path, replace: bool = False) -> None:
        """Write the files into a folder that the job has locked. With `replace`, they overwrite earlier ones."""
        shareable = self._without_private_paths()
        predictions = self.error_analysis.predictions if self.error_analysis else None
        # The files appear together, so that a failed write leaves nothing that would bar the same command.
        with atomic_dir(folder, _RESULTS_JSON, replace) as staging:
            write_csv(staging / _RESULTS_CSV, [_csv_row(row, self) for row in self.rows])
            if predictions is not None:
                write_csv(staging / _PREDICTIONS_CSV, image_csv_rows(predictions, self))
                if predictions.labels is not None:
                    write_csv(staging / _PER_CLASS_CSV, class_csv_rows(predictions, self))
            write_atomically(staging / _REPORT_HTML, self._render_page())
            content = {"format": FORMAT} | dataclasses.asdict(shareable)
            write_atomically(staging / _RESULTS_JSON, json.dumps(content, indent=2) + "\n")

    def __str__(self) -> str:
        mistakes = self._mistake_report()
        findings = [mistakes.headline()] if mistakes and mistakes.num_wrong else []
        return summary.format_for_terminal(self, findings)

    def __repr__(self) -> str:
        headline = self.recommendation[0] if self.recommendation else ""
        return f"<Results: {len(self.rows)} rows on {summary.describe_images(self)}. {headline}>"

    def _repr_html_(self) -> str:
        # In a frame, so that the page's styles and the notebook's leave each other alone.
        page = html.escape(self._render_page())
        return f'<iframe sandbox srcdoc="{page}" style="width: 100%; height: 44rem; border: 0"></iframe>'

    def _without_private_paths(self) -> SweepResults:
        """Return a copy with no path of the user's in its text. The other fields never hold one."""
        return dataclasses.replace(
            self,
            notes=[self.paths.redact(line) for line in self.notes],
            unreadable=[self.paths.redact(line) for line in self.unreadable],
            recommendation=[self.paths.redact(line) for line in self.recommendation],
        )

    def _mistake_report(self) -> MistakeReport | None:
        """Return the report on the native model's mistakes, if there are predictions and labels."""
        predictions = self.error_analysis.predictions if self.error_analysis else None
        if predictions is None or predictions.labels is None:
            return None
        return MistakeReport(predictions, self)

    def _render_page(self) -> str:
        image_folder = self.error_analysis.folder if self.error_analysis else ""
        return render_page(
            "sweep",
            results=self._without_private_paths(),
            sizes=list_sizes(self),
            sources=list_sources(self),
            method_descriptions={row.method: METHOD_DESCRIPTIONS[row.method] for row in self.rows},
            preprocessing={row.source: Preprocessing(**row.preprocessing) for row in self.rows},
            extra_columns=_extra_columns(self),
            is_probe_sweep=is_probe_sweep(self),
            advised_rows=summary.advised_rows(self),
            significance=SignificanceTest(self),
            plots=summary.sweep_plots(self),
            training_plots=self.training_plots,
            error_analysis=self.error_analysis,
            mistakes=self._mistake_report(),
            summary=summary,
            format_size=format_size,
            has_native_cost=has_native_cost,
            relative_name=partial(_relative_name, folder=image_folder),
        )


def _relative_name(file: str, folder: str) -> str:
    """Return an image's name without the folder, or the archive, that holds all the images."""
    return printable(file.removeprefix(folder).lstrip("/\\, "))


class _Column(NamedTuple):
    """A column of the page's list of rows, which shows one attribute of `Row`."""

    title: str
    attribute: str
    explanation: str
    decimals: int = 1


def _extra_columns(results: SweepResults) -> list[_Column]:
    """Return the metrics that say something about this sweep, besides the one that its rows are compared by."""
    native = results.native
    columns = []
    # U+2011 is a hyphen at which a line does not break.
    if native.map is not None:
        columns.append(_Column("Top\u20111", "top1", "How often the best guess is one of the image's labels."))
    if summary.is_unbalanced(results):
        columns.append(_Column("Balanced top\u20111", "balanced_top1", "The mean of the classes' own accuracies."))
    # Among five classes or fewer, every label is in the first five.
    if native.top5 is not None and (results.classes is None or results.classes > 5):
        columns.append(_Column("Top\u20115", "top5", "How often the label is among the five best guesses."))
    if native.loss is not None:
        columns.append(_Column("Loss", "loss", "Cross-entropy. Lower is better.", decimals=3))
    if native.calibration_error is not None:
        explanation = "By how many points the model's confidence misses its accuracy."
        columns.append(_Column("Calibration error", "calibration_error", explanation))
    if summary.is_native_only(results):
        return columns
    if native.top1 is not None:
        explanation = (
            "How often the class is the native size's. With no classifier, 100 times the cosine of the features."
        )
        columns.append(_Column("Agreement", "agreement", explanation))
    explanation = "100 times the cosine between a region's patch features and the native size's."
    columns.append(_Column("Patch agreement", "patch_agreement", explanation))
    return columns


def _csv_row(row: Row, results: SweepResults) -> dict[str, Any]:
    """Return a row of results.csv."""
    top1_low, top1_high = row.top1_interval or (None, None)
    cells: dict[str, Any] = {
        "source": row.source,
        "size": format_size(row.size),
        "method": row.method,
        "top1": row.top1,
        "top1_low": top1_low,
        "top1_high": top1_high,
        "top5": row.top5,
        "loss": row.loss,
        "calibration_error": row.calibration_error,
        "agreement": row.agreement,
        "n": row.n,
        "tokens": row.tokens,
        "gflops": row.gflops,
        "images_per_second": row.images_per_second,
        "scored_by": row.scored_by,
    }
    for name, difference in (("versus_native", row.versus_native), ("versus_baseline", row.versus_baseline)):
        cells[name] = difference.points if difference else None
        cells[f"{name}_low"] = difference.low if difference else None
        cells[f"{name}_high"] = difference.high if difference else None
    return cells | {
        "settings": summary.format_settings(row),
        "preprocessing": str(Preprocessing(**row.preprocessing)),
        "split": results.split,
        "partial": results.partial,
        "balanced_top1": row.balanced_top1,
        "map": row.map,
        "patch_agreement": row.patch_agreement,
    }

"""Position tables and their resampling on an explicit grid, for vitpe's models and for your own."""

from vitpe.position.ids import packed_position_ids, position_ids
from vitpe.position.overflow import sliding_windows, truncate
from vitpe.position.resample import METHODS, resize_table
from vitpe.position.sequence import SequenceTable, SinusoidalTable
from vitpe.position.tables import LearnedTable1D, LearnedTable2D, PositionTable

__all__ = [
    "METHODS",
    "LearnedTable1D",
    "LearnedTable2D",
    "PositionTable",
    "SequenceTable",
    "SinusoidalTable",
    "packed_position_ids",
    "position_ids",
    "resize_table",
    "sliding_windows",
    "truncate",
]

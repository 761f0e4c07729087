"""Position embeddings and their resampling, for vitpe's models and for your own. Nothing here depends on timm.

Start with `resize_table` in `resample.py`. `tables.py` has the tables on a grid of patches, `sequence.py` has those
along a sequence of tokens, and `relative.py` has the schemes that act inside attention.
"""

from vitpe.choices import METHODS
from vitpe.position.resample import resize_table
from vitpe.position.sequence import (
    SequenceTable,
    SinusoidalTable,
    packed_position_ids,
    position_ids,
    sliding_windows,
    truncate,
)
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

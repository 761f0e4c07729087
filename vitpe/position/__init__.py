"""Position tables and their resampling on an explicit grid, for vitpe's models and for your own."""

from vitpe.position.resample import METHODS, resize_table
from vitpe.position.tables import LearnedTable1D, LearnedTable2D, PositionTable

__all__ = ["METHODS", "LearnedTable1D", "LearnedTable2D", "PositionTable", "resize_table"]

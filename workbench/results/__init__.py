"""Result tables, their files, and the questions asked of them. DataFrames in, DataFrames out."""

from .comparison import Comparison, compare
from .results import Results

__all__ = ["Comparison", "Results", "compare"]

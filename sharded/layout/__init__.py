"""Which parameter is in which unit, and which rows are on which rank. Nothing here communicates."""

from sharded.layout.cut import Cut, rows_of
from sharded.layout.part import Part
from sharded.layout.selectors import Selector, select_modules, select_names
from sharded.layout.units import UnitLayout, find_units, has_forward

__all__ = [
    "Cut",
    "Part",
    "Selector",
    "UnitLayout",
    "find_units",
    "has_forward",
    "rows_of",
    "select_modules",
    "select_names",
]

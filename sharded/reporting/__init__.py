"""`sharded.report`: why a job is slow, and where its memory goes. Each file imports only from those above it:

collecting    every rank's totals, from its service thread
times         from those to a step's phases and waits, and the slowest rank
leaks         memory that grows from step to step
flops         the arithmetic of a step, and what the device could do
figures       the result, as attributes, as a dict and as a table
advice        its last line
reporter      the steps since the last call
"""

from sharded.reporting.figures import Report
from sharded.reporting.reporter import Reporter, report

__all__ = ["Report", "Reporter", "report"]

"""Every row of the CPU benchmark, by name."""

from benchmarks import fresh_rows, rows, third_rows

ALL_ROWS = rows.ROWS | fresh_rows.ROWS | third_rows.ROWS

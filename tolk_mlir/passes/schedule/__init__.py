"""Schedules: what their actions mean (`actions`), and the heuristics that write them (`cpu`, `gpu`)."""

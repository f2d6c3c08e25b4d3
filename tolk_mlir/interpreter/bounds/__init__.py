"""Evaluation of a graph on intervals: for each element, every value that a right program may give it."""

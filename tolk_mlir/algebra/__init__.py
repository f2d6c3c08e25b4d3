"""Dtypes, operators, index expressions, layouts and schedules: immutable values, free of xDSL."""

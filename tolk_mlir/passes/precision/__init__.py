"""The three pipelines of a node (required, declared and observed), and the check that they are equal."""

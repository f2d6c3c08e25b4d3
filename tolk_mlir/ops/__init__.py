"""The op library under every front end: promotion, broadcasting and composites."""

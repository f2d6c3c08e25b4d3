"""The in-memory and disk caches."""

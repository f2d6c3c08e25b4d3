"""The default pipeline, and compiling a module into something callable."""

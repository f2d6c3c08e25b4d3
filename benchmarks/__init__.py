"""Speed against other libraries and compilers. Run `python -m benchmarks.cpu --help`."""

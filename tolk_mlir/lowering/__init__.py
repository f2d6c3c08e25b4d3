"""From the tile dialect to LLVM IR, object code and PTX."""

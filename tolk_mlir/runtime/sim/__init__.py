"""The `sim` device: an interpreter of PTX in NumPy, which reports what a GPU would get wrong in silence."""

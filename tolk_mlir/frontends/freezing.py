def split(*a): return None

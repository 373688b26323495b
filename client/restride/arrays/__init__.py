"""Takes the arrays of any library as NumPy views, and gives results back in the caller's form."""

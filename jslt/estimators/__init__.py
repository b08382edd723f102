"""Arrays in, estimates and a verdict out."""

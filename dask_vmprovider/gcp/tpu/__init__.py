"""TPU slices, which have an API of their own."""

"""One command over many inputs: reading the inputs, the options and the earlier results."""

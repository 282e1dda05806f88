"""Small models and data, for trying things out and for bug reports."""

"""Annotation sheets for human raters, and the statistics of their ratings."""

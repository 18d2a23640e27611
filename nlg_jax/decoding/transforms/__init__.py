"""Logit transforms, which compose with `+`."""

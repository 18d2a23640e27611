"""Transformer families. Each file has a family's config, layer wiring and checkpoint names."""

"""Readers of the (source, target) datasets of conditional generation tasks."""

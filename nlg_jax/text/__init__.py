"""Tokenizers, chat templates, and text preprocessing for sequence-to-sequence models."""

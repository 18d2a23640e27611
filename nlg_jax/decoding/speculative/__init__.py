"""Speculative decoding: draft token proposers and their verification."""

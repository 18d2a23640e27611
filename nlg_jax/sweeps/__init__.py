"""Resumable sweeps over models, decoders and seeds, with cached generations and scores."""

"""Loads and saves models: Hugging Face checkpoints, training workdirs and exports."""

"""Baselines that are trained from scratch: n-grams, templates, the NNLM, the LSTM and seq2seq."""

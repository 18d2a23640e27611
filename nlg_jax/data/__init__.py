"""Dataset readers, tokenized corpora and Grain input pipelines."""

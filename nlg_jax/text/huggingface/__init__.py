"""Loads and saves tokenizers in the format of transformers, without importing transformers.

`loading` resolves a checkpoint's files into one *document*: the parsed contents of an equivalent
`tokenizer.json`. `tokenizer` runs the document with the `tokenizers` library.
"""

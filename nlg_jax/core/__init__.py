"""Model protocols, specs, errors and the value types that all other packages share.

Docstrings and comments throughout the library give array shapes with these axis names:

    B  batch size
    W  hypotheses per prompt: beams or samples
    K  candidate or draft tokens per hypothesis
    P  padded prompt length
    N  generated tokens
    T  target or query positions
    S  source or key positions
    H  attention heads
    D  hidden size
    V  vocabulary size
    C  UTF-8 bytes per token, for a character-level encoder
"""

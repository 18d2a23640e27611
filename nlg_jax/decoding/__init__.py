"""Decoding algorithms as pure functions on arrays.

`decode` validates its inputs and runs the decode loop of `loop`. A decoder is a chain of logit
`transforms` followed by one `search`. Importing this package registers the built-in specs.

Axes: B batch, W hypotheses per row, R results per row, K candidates or draft tokens, P padded
prompt length, N `max_new_tokens`, S padded source length, E end tokens, D hidden size,
V vocabulary size.
"""

from nlg_jax.decoding import specs as specs

"""The `nnx` modules from which models are assembled.

The attribute path of a parameter, such as `blocks.0.feed_forward.expand.weight`, is its checkpoint
key, so renaming an attribute that holds parameters breaks saved models.

Shapes use B for the batch size, W for hypotheses, T for target or query positions, S for source or
key positions, H for attention heads, D for the hidden size (the head dimension after H), E for the
encoder's hidden size and V for the vocabulary size.
"""

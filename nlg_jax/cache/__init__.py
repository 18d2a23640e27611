"""The KV cache, and the chunked prefill that fills it."""

"""Pure array kernels. This is the only package whose code depends on the platform."""

"""The device mesh, device memory and the persistent compilation cache."""

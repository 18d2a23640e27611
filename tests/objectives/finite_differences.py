"""Reference gradients of NumPy functions, which need no compilation."""

import numpy as np

STEP_SIZE = 1e-5


def estimate_gradient(function, point):
    """Returns the gradient of a scalar `function` at `point`, by float64 central differences."""
    offsets = STEP_SIZE * np.eye(point.size).reshape(-1, *point.shape)
    differences = [function(point + offset) - function(point - offset) for offset in offsets]
    return np.reshape(differences, point.shape) / (2 * STEP_SIZE)

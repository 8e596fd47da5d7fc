"""How far a result may be from its reference."""

from typing import Any

import numpy as np

# The greatest relative L2 error in each dtype. TF32 has the mantissa of f16, and so its limit.
TOLERANCE = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}


def relative_error(got: Any, want: Any) -> float:
    got, want = np.asarray(got).astype("f8"), np.asarray(want).astype("f8")
    if got.shape != want.shape:
        raise ValueError(f"A result has shape {got.shape}, but its reference has {want.shape}.")
    return float(np.linalg.norm(got - want) / max(float(np.linalg.norm(want)), 1e-30))

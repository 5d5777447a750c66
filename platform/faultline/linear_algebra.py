"""Linear algebra that runs on numpy arrays and torch tensors, and exports to ONNX and OpenVINO."""

from typing import Any


def solve_positive_definite(matrix: Any, right_side: Any, identity: Any) -> Any:
    """Solves (…, n, n) @ x = (…, n, k) by Gauss-Jordan elimination, for a small n.

    `identity` is the n×n identity matrix, of the same array type. Neither ONNX nor OpenVINO has a
    solver, and a positive definite `matrix` needs no pivoting.
    """
    for index in range(len(identity)):
        row = slice(index, index + 1)
        factors = (matrix[..., row] - identity[:, row]) / matrix[..., row, row]
        right_side = right_side - factors * right_side[..., row, :]
        matrix = matrix - factors * matrix[..., row, :]
    return right_side

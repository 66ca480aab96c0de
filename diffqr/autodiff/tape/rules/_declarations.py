"""The functions of the standard that have no derivative, or are another's alias."""

_GROUPS = (
    "ceil floor floor_divide round trunc",
    "equal greater greater_equal less less_equal not_equal isfinite isin isinf isnan signbit",
    "all any logical_and logical_not logical_or logical_xor",
    "bitwise_and bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor",
    "argmax argmin argsort count_nonzero nonzero searchsorted linalg.matrix_rank",
    "empty empty_like eye ones ones_like zeros zeros_like",
    "broadcast_shapes can_cast finfo iinfo isdtype result_type",
)
CONSTANT = tuple(name for group in _GROUPS for name in group.split())

REFUSED = ("arange", "from_dlpack")

ALSO_IN_LINALG = ("matmul", "matrix_transpose", "tensordot", "vecdot")

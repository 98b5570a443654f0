"""Where the products of product.h beat torch's, for the kernels that are mostly such products."""

from functools import cache

from nightloop.system.cpu import cpu_info

# Larger matrices leave a core's cache, and BLAS does better.
LONGEST_SHORT_SIDE = 256
MOST_ENTRIES = 256 * 1024


def suits_product(rows: int, columns: int, is_bf16: bool) -> bool:
    """Tell whether C should multiply by a matrix of this shape, in this precision."""
    if is_bf16 and _has_matrix_units():
        return False
    return min(rows, columns) <= LONGEST_SHORT_SIDE and rows * columns <= MOST_ENTRIES


@cache
def _has_matrix_units() -> bool:
    """Tell whether the processor has AMX, which only torch's products use."""
    return "amx_bf16" in cpu_info().get("flags", "").split()

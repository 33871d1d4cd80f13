"""Checks what a plug-in returns, as numpy would quietly broadcast many a mistake."""

import numpy as np

from scheduler_worker.plugin import Column, Mask, Search


def checked_mask(mask: Mask, search: Search) -> Mask:
    mask = np.asarray(mask)
    if mask.shape != search.candidates.shape or mask.dtype != np.bool_:
        raise TypeError(f"expected a boolean for each node, got {mask.dtype} of shape {mask.shape}")
    return mask


def checked_column(column: Column, search: Search) -> Column:
    column = np.asarray(column, np.float64)
    if column.shape != search.candidates.shape:
        raise TypeError(f"expected a number for each node, got shape {column.shape}")
    return column

"""Stops a plan that has too many tensors before it is complete. A short recipe can make very many."""

from restride import limits


def check_growth(tensor_count: int, piece_count: int = 0) -> None:
    limits.TENSORS.check(tensor_count)

"""Groups tensors by their size. The engines' virtualenvs import this too."""

from collections.abc import Iterable, Iterator

from torch import Tensor


def in_buckets(named: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    """Yield the tensors in order, in buckets of at most `limit` bytes. A larger tensor goes alone."""
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in named:
        if bucket and size + tensor.nbytes > limit:
            yield bucket
            bucket, size = {}, 0
        bucket[name] = tensor
        size += tensor.nbytes
    yield bucket

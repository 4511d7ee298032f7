"""The smallest Triton kernel. It has a file to itself, since only a GPU's torch comes with Triton."""

import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def add_one(number: tl.tensor) -> None:
    tl.store(number, tl.load(number) + 1)

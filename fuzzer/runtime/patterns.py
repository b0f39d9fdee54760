"""A test of the device's memory. Reproducers carry a copy of it."""

import contextlib
from collections.abc import Iterator

import torch


def bad_places(device: torch.device, count: int, words: int) -> Iterator[str]:
    """For each block and each of two patterns: where it is wrong twice over, or ""."""
    pattern, blocks = torch.arange(words, dtype=torch.int32).mul_(-1640531527), []
    with contextlib.suppress(RuntimeError):  # Another program may have taken the rest.
        for _ in range(count):
            blocks.append(torch.empty(words, dtype=torch.int32, device=device))
    for expected in pattern, ~pattern:
        for number, block in enumerate(blocks):
            if torch.equal(got := block.copy_(expected).cpu(), expected):
                yield ""
                continue
            wrong = ((got != expected) & (block.copy_(expected).cpu() != expected)).nonzero()
            yield (
                f"word {int(wrong[0]):,} of block {number} does not keep its value"
                if len(wrong)
                else ""
            )

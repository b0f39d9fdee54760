"""Whether a case fits in memory."""

import math
from dataclasses import dataclass

from fuzzer.ops.cutting import Cutting
from fuzzer.program.sizes import shape_of
from fuzzer.program.steps import Call, Input, Program, Ref

HOST_BYTES_PER_ELEMENT = 80  # The copies, the float64 reference and the comparison.
DEVICE_BYTES_PER_ELEMENT = 16
_COPIES = 6  # Ours, a shared device's, one to compare, and the gaps of a layout.
_ITEM_BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "int8": 1, "uint8": 1}


@dataclass(frozen=True)
class Room:
    """The bytes that one worker may use."""

    host: int
    device: int

    def elements(self) -> int:
        fits = min(self.host // HOST_BYTES_PER_ELEMENT, self.device // DEVICE_BYTES_PER_ELEMENT)
        return max(fits, 2**12)

    def holds(self, program: Program) -> bool:
        load = program.load()
        # Host and device may be the same memory.
        tiled = load.tiled * _ITEM_BYTES.get(program.dtype, 8) * 2.2
        elements = load.elements * (2 if "complex" in program.dtype else 1)
        if tiled > min(self.host, self.device) or elements * DEVICE_BYTES_PER_ELEMENT > max(
            self.device, 2**16
        ):
            return False
        return elements <= self.elements() or _bytes_in_pieces(program) <= self.host


def _bytes_in_pieces(program: Program) -> float:
    """What the host needs, if each call can be judged a piece at a time."""
    steps = (step for step in program.steps if isinstance(step, Input | Call))
    shapes = {Ref(one.name): shape_of(one.shape, program.sizes) for one in steps if one.shape}
    largest = 0
    for call in program.calls():
        is_known = shapes.keys() >= {Ref(call.name), *call.operands()}
        if not is_known or (cutting := Cutting.of(call, shapes)) is None:
            return math.inf
        largest = max(largest, cutting.elements(cutting.steps()))
    copies = _COPIES * _ITEM_BYTES.get(program.dtype, 16) * sum(map(math.prod, shapes.values()))
    return copies + largest * HOST_BYTES_PER_ELEMENT

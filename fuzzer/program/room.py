"""Whether a case fits in memory."""

from dataclasses import dataclass

from fuzzer.program.steps import Program

HOST_BYTES_PER_ELEMENT = 80  # The copies, the float64 reference and the comparison.
DEVICE_BYTES_PER_ELEMENT = 16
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
        return elements <= self.elements() and tiled <= min(self.host, self.device)

"""A torch call as it was seen: shapes, strides and ranges, but no values."""

from msgspec import Struct

from fuzzer.program.steps import Arg, TypeName, Values


class Operand(Struct, frozen=True, omit_defaults=True):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: TypeName
    values: Values
    offset: int = 0
    on_host: bool = False
    requires_grad: bool = False


class RecordedCall(Struct, frozen=True, tag="call", omit_defaults=True):
    """Its arguments refer to its operands as `t0`, `t1` and so on."""

    op: str
    args: tuple[Arg, ...] = ()
    kwargs: dict[str, Arg] = {}
    operands: tuple[Operand, ...] = ()
    autocast: str | None = None
    in_place: bool = False
    uncovered: str = ""  # Why no program can make this call.

    def __str__(self) -> str:
        operands = ", ".join(f"{one.dtype}{list(one.shape)}" for one in self.operands[:6])
        return f"{self.op}({operands}{', ...' * (len(self.operands) > 6)})"

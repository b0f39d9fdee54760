"""Recurrent layers, as `nn.LSTM` and its kin call them."""

from fuzzer import Builder, Dim, Tensor, Values, strategy

GATES = {"lstm": 4, "gru": 3, "rnn": 1}
WIDTHS = (16, 64, 128, 256, 512)
# Larger weights make a long sequence chaotic, and then any result is within rounding.
WEIGHTS = Values(low=-0.125, high=0.125)


def weights(b: Builder, op: str, inputs: Dim, hidden: Dim, biased: bool) -> list[Tensor]:
    rows = hidden * GATES[op.split(".")[1].split("_")[0]]
    shapes = [(rows, inputs), (rows, hidden), *[(rows,)] * (2 * biased)]
    return [b.tensor("weight", shape, WEIGHTS) for shape in shapes]


def state(b: Builder, op: str, shape: tuple[Dim, ...]) -> Tensor | list[Tensor]:
    hidden = b.tensor("state", shape, Values())
    return [hidden, b.tensor("cell", shape, Values())] if "lstm" in op else hidden


@strategy("torch.lstm torch.gru torch.rnn_tanh torch.rnn_relu", family="recurrent", weight=0.7)
def layer(b: Builder, op: str) -> None:
    steps, batch = b.size("steps", 1, 300, (1, 8, 32), seldom_above=12), b.count("batch", 1)
    inputs, hidden = (
        b.size("inputs", typical=WIDTHS),
        b.size("hidden", 1, 512, WIDTHS, seldom_above=128),
    )
    layers, ways, biased, batch_first = b.pick(1, 2), b.pick(1, 2), b.pick(True, False), b.flag()
    outer = (batch, steps) if batch_first else (steps, batch)
    x = b.tensor("x", (*outer, inputs), Values())
    widths = [inputs] * ways + [hidden * ways] * (ways * (layers - 1))
    flat = [one for width in widths for one in weights(b, op, width, hidden, biased)]
    start = state(b, op, (layers * ways, batch, hidden))
    cells = steps * layers * ways
    b.call(
        op, x, start, flat, biased, layers, 0.0, True, ways == 2, batch_first,
        result=(*outer, hidden * ways),
        work=cells * batch * hidden * (inputs + hidden) * 4,
        scratch=cells * (batch * hidden * 8 + 256),
    )  # fmt: skip


@strategy("torch.lstm_cell torch.gru_cell", family="recurrent", weight=0.3)
def cell(b: Builder, op: str) -> None:
    batch, inputs, hidden = b.count("batch", 1), b.size("inputs"), b.size("hidden")
    x, start = b.tensor("x", (batch, inputs), Values()), state(b, op, (batch, hidden))
    b.call(
        op, x, start, *weights(b, op, inputs, hidden, b.flag()),
        result=(batch, hidden), work=batch * hidden * (inputs + hidden) * 4, scratch=batch * hidden * 8,
    )  # fmt: skip

"""The work of every contender: linear, softmax and layer norm, at sides up to 256."""

from fuzzer import strategy


def matrix(b):
    return b.tensor("x", (b.size("rows", 1, 256), b.size("width", 1, 256)))


@strategy("F.linear", family="like_work")
def linear(b, op):
    x, out = matrix(b), b.size("out_features", 1, 256)
    weight, bias = b.tensor("weight", (out, x.shape[1])), b.optional("bias", (out,))
    b.call(op, x, weight, bias=bias, result=(x.shape[0], out), work=x.shape[0] * x.shape[1] * out)


@strategy("torch.softmax", family="like_work")
def softmax(b, op):
    x = matrix(b)
    b.call(op, x, dim=b.axis(x), result=x.shape)


@strategy("F.layer_norm", family="like_work")
def layer_norm(b, op):
    x = matrix(b)
    b.call(op, x, x.shape[1:], weight=b.optional("weight", x.shape[1:]), result=x.shape)

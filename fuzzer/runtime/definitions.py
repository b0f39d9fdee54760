"""What defines each factorisation. Signs, orders and pivots are free, so only these are compared.

Each takes the matrix and the results, in float64. Reproducers carry copies of them.
"""

import torch
from torch import Tensor


def qr_defined(a: Tensor, q: Tensor, r: Tensor) -> list[Tensor]:
    if not q.numel():  # Only R was asked for.
        return [r.mH @ r, r.triu().ne(r).double()]
    return [q @ r, q.mH @ q, r.triu().ne(r).double()]


def geqrf_defined(a: Tensor, packed: Tensor, tau: Tensor) -> list[Tensor]:
    rank = tau.shape[-1]
    q = torch.linalg.householder_product(packed[..., :rank], tau)
    return qr_defined(a, q, packed[..., :rank, :].triu())


def svd_defined(a: Tensor, u: Tensor, s: Tensor, vh: Tensor) -> list[Tensor]:
    rank = s.shape[-1]
    return [u[..., :rank] * s[..., None, :] @ vh[..., :rank, :], s, u.mH @ u, vh @ vh.mH]


def old_svd_defined(a: Tensor, u: Tensor, s: Tensor, v: Tensor) -> list[Tensor]:
    return svd_defined(a, u, s, v.mH)


def eigh_defined(a: Tensor, values: Tensor, vectors: Tensor) -> list[Tensor]:
    return [vectors * values[..., None, :] @ vectors.mH, values, vectors.mH @ vectors]


def eigvals_defined(a: Tensor, values: Tensor) -> list[Tensor]:
    """Means of their powers, which depend on no order and are well conditioned."""
    return [(values**power).mean(-1, keepdim=True) + 1 for power in (1, 2, 3)]


def eig_defined(a: Tensor, values: Tensor, vectors: Tensor) -> list[Tensor]:
    residual = a.to(vectors.dtype) @ vectors - vectors * values[..., None, :]
    return [residual + 1, vectors.norm(dim=-2), *eigvals_defined(a, values)]


def lu_defined(a: Tensor, p: Tensor, low: Tensor, up: Tensor) -> list[Tensor]:
    shapes = low.triu(), up.triu().ne(up).double()
    return [p @ low @ up if p.numel() else low @ up, *shapes]


def lu_factor_defined(a: Tensor, packed: Tensor, pivots: Tensor, *info: Tensor) -> list[Tensor]:
    valid = pivots.clamp(1, max(a.shape[-2], 1))
    return [*lu_defined(a, *torch.lu_unpack(packed, valid)), pivots - valid, *info]


def lstsq_defined(a: Tensor, solution: Tensor, *others: Tensor) -> list[Tensor]:
    return [solution]

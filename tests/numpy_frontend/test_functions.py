"""NumPy's functions, indexing and writes, each written once and run both by NumPy and compiled."""

# A case is one line, however long.
# ruff: noqa: E501

import numpy as np
import pytest
from against_numpy import agrees, check, integers, interpreted
from helpers import normal
from numpy.lib.stride_tricks import sliding_window_view

ARGUMENTS = {
    "v": normal(19),
    "w": normal(19, seed=1),
    "x": normal(7, 19, seed=2),
    "y": normal(7, 19, seed=3),
    "s": normal(6, 6, seed=4),
    "t": normal(3, 5, 19, seed=5),
    "q": normal(2, 3, 4, 5, seed=6),
    "n": np.where(normal(7, 19, seed=7) > 1, np.nan, normal(7, 19, seed=8)),
    "k": integers(7, 19),
    "i": integers(4, low=-3, high=3, dtype=np.int64, seed=1),
    "j": integers(2, 4, low=0, high=5, seed=2),
    "e": normal(0, 19),
    "z": np.array(1.5, np.float32),
}

READS = """
x.sum(), x.sum(0), x.sum(-1, keepdims=True), t.sum((0, 2)), x.sum(()), z.sum(), e.sum(0)
np.sum(k, dtype=np.int8), np.sum(x, 1, np.float64), np.sum(x, where=y > 0), np.sum(v, initial=3)
np.max(x, 0), x.min(), np.amax(e, 0, initial=-1), np.max(x, 1, where=y > 0, initial=-9), np.ptp(x, 1)
x.mean(), k.mean(0), np.mean(x, 1, where=y > -1), e.mean(1)
x.var(1), x.std(0, ddof=1), np.var(t, (0, 1), keepdims=True), np.std(x, 1, where=y > -1), np.var(x, correction=1)
x.argmax(), x.argmin(0), k.argmax(1, keepdims=True), n.argmax(1), np.argmin(t, keepdims=True), z.argmax()
np.nansum(n, 0), np.nanmax(n, 1), np.nanmin(n), np.nanmean(n, 1), np.nanstd(n, 1), np.nanvar(n, 0, ddof=1)
np.nanargmax(n, 1), np.nancumsum(n, 1), np.nanprod(n, 0), np.nan_to_num(n / (k != 0), nan=2)
x.cumsum(), x.cumsum(0), k.cumprod(0), np.cumulative_sum(v, include_initial=True), np.maximum.accumulate(k, 1)
(x > 0).any(0), (x > -3).all(), np.count_nonzero(k, 1), np.logical_xor.reduce(k > 0), np.bitwise_or.reduce(k, 1)
np.add.reduce(x), np.multiply.outer(v, w), np.subtract.outer(x, v), np.logaddexp.reduce(x, 1)
np.average(x, 1, v * v), np.average(k), np.average(x, 0, y * y, returned=True)
np.median(x, 1), np.median(s), np.median(n, 0, keepdims=True)
np.quantile(x, 0.3, 1), np.percentile(k, [10, 100], 0, keepdims=True), np.quantile(k, 0.5)
np.sort(x), np.sort(n, 0), np.sort(s, None), np.argsort(k, kind="stable"), np.argsort(x, 0), np.partition(v, 3)[3]
np.diff(x), np.diff(x, 2, 0), np.diff(v, prepend=0, append=w), np.diff(k > 0), np.gradient(x), np.trapezoid(x, v)
x @ y.T, v @ w, x @ v, v @ y.T, t @ y.T, t[:, None] @ t.mT, k @ k.T, (k > 5) @ (k.T > 5), e.T @ e
np.dot(t, y.T), np.dot(v, 2), x.dot(v), np.inner(x, y), np.vdot(x, y), np.outer(v, s), np.dot(q, t)
np.tensordot(t, x, ([2], [1])), np.tensordot(s, s), np.tensordot(v, w, 0), np.vecdot(x, y, axis=0), np.matvec(x, v)
np.einsum("ij,kj->ik", x, y), np.einsum("ii", s), np.einsum("ii->i", s), np.einsum("...j,j", t, v), np.einsum("ji", x)
np.einsum("ij,ij->", x, y), np.einsum("ij,kj,kl->il", x, y, x), np.einsum("ij,k->ki", x, v), np.einsum(x, [0, 1], v, [1])
np.einsum("ij,ij->ij", x, y[:1]), np.einsum("ij,ij->j", x, y[:1]), np.einsum("bij,bkj->b", t, t, optimize=True)
np.trace(s), s.trace(1), np.kron(j, s), np.cross(x[:, :3], y[:, :3]), np.linalg.matrix_power(s, 3)
np.linalg.norm(x), np.linalg.norm(x, axis=1, keepdims=True), np.linalg.norm(v, 1), np.linalg.norm(x, np.inf)
np.linalg.norm(v, 3), np.linalg.norm(k, 0, 1), np.linalg.vector_norm(t, axis=(0, 2)), np.linalg.matrix_norm(t, ord=1)
np.convolve(v, w[:4], "same"), np.convolve(w[:4], v), np.correlate(v, w[:5]), np.correlate(w[:4], v, "same")
np.cov(x), np.corrcoef(v, w), np.polyval([1, -2, 3], v), np.linalg.multi_dot([x, y.T, x])
np.where(x > 0, x, 0), np.where(k, 1, 2.5), np.where(v > 0, k, y), np.where(z > 0, z, z), np.where(k > 0, k.astype("u1"), 255)
np.clip(x, -1, 1), x.clip(max=0), np.clip(k, 0.5, None), np.clip(n, y, 1), np.clip(k.astype("u1"), -5, 300)
np.round(x * 9), x.round(1), np.round(k * 7, -1), np.fix(x), np.sinc(v), np.isclose(x, y, atol=1), np.array(np.allclose(x, x))
np.select([x > 1, x < -1], [x, k], 7), np.choose(k % 2, [x, y]), np.isin(k, [1, 2]), np.array(np.array_equal(k, k))
np.searchsorted(np.sort(v), x), np.searchsorted(np.sort(k[0]), k, "right"), np.interp(x, np.sort(v), w)
np.bincount(j.ravel(), minlength=5), np.unravel_index(j, (2, 3)), np.ldexp(x, k), np.modf(x * 3)
x.reshape(-1), x.reshape(19, 7), t.reshape((-1, 5), order="F"), x.T.ravel(), x.flatten("F"), z.reshape(1, 1)
t.T, t.transpose(1, 0, 2), t.swapaxes(0, -1), np.moveaxis(q, (0, 1), (-1, 0)), np.rollaxis(q, 2), np.rot90(x, 3)
np.expand_dims(x, (0, -1)), x[None, :, None].squeeze(), np.squeeze(x[:1], 0), np.atleast_3d(v), np.atleast_2d(z, v)
np.broadcast_to(v, (2, 19)), np.broadcast_arrays(v, x), np.flip(t), np.flip(x, 1), np.flipud(x), np.fliplr(x)
np.diagonal(x), t.diagonal(-1, 0, 2), np.diagonal(x, 30), np.diag(v), np.diag(v, -2), np.diag(x, 3)
np.tril(x), np.triu(t, 2), np.tril(k, -1), np.triu(v)
np.concatenate([x, y, e]), np.concatenate((x, k), 1), np.concatenate([v, s], None), np.concatenate(t), np.append(v, 1)
np.stack([x, y], -1), np.hstack([v, z]), np.vstack([v, x]), np.dstack([x, y]), np.column_stack([v, x.T])
np.block([[x, y], [y, x]]), np.array([v[0], 1, v[2]], like=v), np.stack([v, np.ones(19, np.float32)])
np.split(s, 3), np.split(x, [2, 5, 40], 1), np.array_split(v, 4), np.hsplit(s, 2), np.unstack(t), list(j)
np.roll(v, 3), np.roll(x, -25), np.roll(x, (1, 2), (0, 1)), np.roll(v, i[0]), np.roll(e, 1, 0)
np.repeat(v, 3), x.repeat(2, 0), np.repeat(j, [2, 0], 0), np.tile(v, 2), np.tile(x, (2, 1, 3)), np.resize(v, (5, 9))
np.pad(x, 2), np.pad(x, ((1, 0), (0, 3)), constant_values=7), np.pad(j, (1, 2), constant_values=((1, 2), (3, 4)))
np.pad(x, 9, "reflect"), np.pad(x, 9, "symmetric"), np.pad(x, (9, 1), "wrap"), np.pad(x, 2, "edge")
np.pad(x, (6, 2), "reflect"), np.pad(x, (7, 0), "symmetric"), np.pad(t, ((0, 0), (5, 1), (0, 4)), "wrap")
np.insert(x, -2, 1, 1), np.insert(x, 3, v, 0), np.digitize(x, [0, 1]), np.digitize(k, [3, 1, 0], True), round(x[0, 0], 1)
np.pad(v, 2, constant_values=z), np.pad(e, 1), np.pad(x[:1], 2, "reflect")
sliding_window_view(v, 4).sum(-1), sliding_window_view(x, (2, 3))[::2], sliding_window_view(t, 2, 1)
x[2], x[-1, 3], x[1:5, ::-2], x[..., None, 4], x[5:1], x[-99:99:3], x[4::-1], x[:, 17:2:-5], z[()], z[...], x[0, 0, ...]
x[i], x[:, j], x[i, j], t[i, :, j], t[:, i, j], t[1, :, j], q[:, i, 1, j], q[:, 1, :, j], x[None, i, None]
x[[0, 2, -1]], x[np.arange(7), k[:, 0]], x[np.arange(7) > 2], x[np.eye(7, 19) > 0], x[[]], x[True], x[i[0]], x[i[0], j[0, 0]]
np.take(x, j), np.take(x, i, 1), x.take([1, 30], 0, mode="wrap"), np.take(v, k, mode="clip"), np.delete(x, [1, 2], 0)
np.take_along_axis(x, np.argsort(x), 1), np.take_along_axis(x, k[:2] % 7, 0), np.asarray(np.arange(9.0), like=j)[j]
np.zeros_like(x), np.ones_like(k, float), np.full_like(k, 2.7), np.full_like(x, z, shape=3), np.full((2, 3), 4, like=x)
np.zeros(3, like=x), np.ones((2, 2), bool, like=x), np.eye(3, 5, 1, like=x), np.tri(4, k=-1, like=x), np.identity(2, like=x)
np.arange(5, like=x), np.arange(9, -3, -2, like=x), np.arange(0, 1, 0.3, like=x), np.arange(4, dtype="f4", like=x)
np.linspace(z, 4, 7), np.linspace(v, w, 3, endpoint=False), np.meshgrid(v, i), np.meshgrid(v, i, w, indexing="ij", sparse=True)
x.view(np.int32), x.copy(), np.ascontiguousarray(x.T), x.astype(np.float16), x.real, x.flat[20], np.asarray(x, like=x)
x.shape, x.ndim, x.size, len(x), x.dtype, np.shape(v), np.result_type(x, k), isinstance(x, np.ndarray), x.nbytes
x + np.arange(19), np.ones(19, np.float32) * x, x * [2], x - np.float32(1), np.add(k, 1, dtype=np.float32), -k, ~k, +x
"""

WRITES = """
x += y; x *= 2
x[1] = v; x[:, 2] = 0; x[-1, -1] = z; x[2:5, ::-3] = y[0, :7]
x[1:] = x[:-1]
x += x[::-1]
x[1:4][1][::2] = 5
x.T[3] = y[:, 0]; x.T[::2] += 1
t.transpose(2, 0, 1)[4:9, 1] = s[:5, :5]
x.reshape(-1)[5:40:3] = 1
x.reshape(19, 7)[2] = 1; x.reshape(19, 7).T[...] *= 2
x.T.reshape(-1)[:9] = 0
x[:, :4].ravel()[0] = 7; x[2].ravel()[1] = 8; v[::2].ravel()[0] = 9; v[::2].reshape(2, 5)[0] = 6
r = x.reshape(-1); x[0] = 0; return r
r = x.T.reshape(-1); x[0] = 0; return r
r = x[2]; x *= 2; return r
r = x.view(np.int32).reshape(-1); x[0] = 0; return r
r = x[2, 3]; r += 1; return r
r = x[i]; r += 1; return r
r = x[i[0]]; r += 1; x[i[1]][3] = 0; return r
r = x.copy(); c = r[:, 1]; c[:] = 0; r[0] += 1; return r, c
r = np.zeros_like(x); r[1:-1] = x[2:] - x[:-2]; return r
r = (x.T + 1).reshape(-1); r += 1; return r
r = x.astype(np.float32, copy=False); r += 1
r = np.ascontiguousarray(x); r += 1; r = np.ascontiguousarray(y.T); r += 1
x[i] = 3
x[:, j[0]] = y[:, :4]
t[i, :, j[0]] = 1; q[:, i % 2, j[0] % 4] = v[:5]
x[i] += 1
x[2:, ::2][i] = v[:10]
x.T[j[0], i] = v[:4]
x.reshape(-1)[j] = 0; z[None][i * 0] = 4
x[x > 0] = 0; y[:, v > 0] = z; t[..., w > 0] = 1
x[np.arange(7) > 3] = y[:3]
np.add.at(v, j, 1); np.add.at(x, (i, j), y[:2, :4]); np.maximum.at(k, i, k[0]); np.subtract.at(w, i, w[:4])
np.multiply.at(x[::-1], (slice(None), i), 2)
np.add(x, y, out=x); np.exp(v, out=y[0]); np.multiply(x, 2, out=y, where=k > 0)
np.matmul(s, s, out=s); np.sum(x, 0, out=v); np.max(x, 0, w); np.clip(y, 0, 1, out=y); np.cumsum(k, 0, out=k)
s @= s
r = np.zeros(19, like=x); np.sum(x, 0, out=r); np.concatenate([v[:9], v[:10]], out=w); np.stack([v] * 7, out=y); return r
k[0] = v * 3; k //= 2; k <<= 1
x.fill(2); v.sort(); np.copyto(y, w, where=k > 0); np.fill_diagonal(s, v[:4]); np.put(w, [1, 3], 5)
np.put_along_axis(x, k[:, :1] % 19, 9, 1); np.putmask(y, k > 0, v); np.nan_to_num(n, copy=False)
np.einsum("ii->i", s)[:] = 0; a, b = np.split(s, 2); a += b
x[0], x[1] = x[1], x[0]
z += 1; e[:] = 1; x[3:3] = 1; x[0] = y[None, None, 0]
"""

MISTAKES = """
x + s
x @ y
x[7]
x[0, 0, 0]
x[[0, 9]]
x[1.5]
x[x[0]]
x[i, j[:, :3]]
x[::0]
x.reshape(5, -1)
x.sum(2)
x.sum((0, 0))
e.max(0)
e.argmax()
np.concatenate([x, s])
np.split(x, 2)
np.squeeze(x, 0)
np.einsum("ij,jk", x, y)
np.pad(x, -1)
np.pad(e, 1, "edge")
sliding_window_view(v, 20)
k.__iadd__(x)
v.__iadd__(x)
x.__setitem__(0, s)
np.broadcast_to(v, (2, 19)).fill(0)
np.diagonal(s).fill(0)
k.astype(np.int8) + 300
k ** -1
-(k > 0)
x & y
len(z)
"""


def function_of(body):
    """The function with this body, and the arguments that it names."""
    names = [name for name in ARGUMENTS if name in compile(body.replace("return ", ""), "", "exec").co_names]
    space = {"np": np, "sliding_window_view": sliding_window_view}
    exec(f"def case({', '.join(names)}): {body}", space)
    return space["case"], [ARGUMENTS[name] for name in names]


BODIES = [f"return {line}" for line in READS.strip().split("\n")] + WRITES.strip().split("\n")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("body", BODIES)
def test_as_numpy(body, device):
    function, arguments = function_of(body)
    check(function, *arguments, device=device)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("body", BODIES)
def test_as_numpy_with_dynamic_sizes(body):
    function, arguments = function_of(body)
    names = function.__code__.co_varnames[: len(arguments)]
    dynamic = {
        name: {
            axis: {7: "rows", 19: "columns"}[size] for axis, size in enumerate(array.shape) if size in (7, 19)
        }
        for name, array in zip(names, arguments, strict=True)
    }
    run = interpreted(function, dynamic)
    if "np.delete" in body:
        with pytest.raises(ValueError, match="dynamic size"):
            run(*arguments)
        return
    for rows, columns in ((7, 19), (6, 17), (1, 19), (7, 1), (0, 19), (7, 0)):
        sizes = {7: slice(rows), 19: slice(columns)}
        smaller = [a[(*(sizes.get(size, slice(None)) for size in a.shape), ...)].copy() for a in arguments]
        try:
            function(*(array.copy() for array in smaller))
        except ZeroDivisionError:
            assert "np.average" in body  # Its weights sum to zero, which only their values show.
        except (ValueError, IndexError):
            with pytest.raises((ValueError, IndexError)):
                run(*smaller)
        else:
            agrees(function, *smaller, run=run)


@pytest.mark.parametrize("body", MISTAKES.strip().split("\n"))
def test_raises_as_numpy(body):
    function, arguments = function_of(body)
    with pytest.raises((ValueError, TypeError, IndexError, OverflowError)) as expected:
        function(*(array.copy() for array in arguments))
    with pytest.raises(TypeError if expected.errisinstance(TypeError) else expected.type):
        interpreted(function)(*arguments)

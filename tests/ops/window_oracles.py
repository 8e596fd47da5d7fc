"""Window layers in float64 NumPy, a window at a time, sharing nothing with their references."""

import numpy as np
from ml_dtypes import float8_e4m3fn

from tests.ops.oracles import layer_norm, linear, max_pool2, softmax

EPS = {"swin": 1e-5, "hiera": 1e-6, "l2": 1e-12, "fp8": 2.0**-13}


def f16(x):
    with np.errstate(over="ignore"):
        return np.asarray(x).astype("f2").astype("f8")


def q8(x):
    return f16(x).clip(-448, 448).astype(float8_e4m3fn).astype("f8")


def exponential_a(s):
    t = np.clip(s, -21.640625, 21.640625)
    return 2 ** (t * (1 - 0.0007119178771972656 * t**2) - 5.05078125)


def exponential_b(s):
    t = f16(s * 0.017181396484375).clip(-0.55615234375, 0.55615234375)
    v = 32 * f16(t * f16(0.92724609375 - t**2) + 1.375) - 47
    return 2 ** np.floor(v) * (1 + v - np.floor(v))


def gate(z):
    c = np.clip(z, -2, 2)
    return z * (0.5 + c * (0.412109375 - 0.0810546875 * abs(c)))


def reflect(i, size):
    while not 0 <= i < size:
        i = 0 if size == 1 else min(abs(i), 2 * size - 2 - abs(i))
    return i


def _roundings(fp8):
    return (q8, f16) if fp8 else (np.asarray, np.asarray)


def _dense(x, weight, bias, fp8):
    quantize, half = _roundings(fp8)
    return linear(quantize(x), quantize(weight), None if bias is None else half(bias))


def patch_merge(x, weight, bias=None, fp8=False):
    cells = np.concatenate([x[..., i::2, j::2, :] for i in (0, 1) for j in (0, 1)], -1)
    out = _dense(cells, weight, bias, fp8)
    return q8(out.clip(-6.28125, 6.28125)) if fp8 else out


def patch_expand(x, skip, weight, bias=None, fp8=False):
    quantize, half = _roundings(fp8)
    parts = np.split(quantize(_dense(x, weight, bias, fp8)), 4, -1)
    out = parts[0].repeat(2, -3).repeat(2, -2)
    for i, part in enumerate(parts):
        out[..., i // 2 :: 2, i % 2 :: 2, :] = part
    return half(out if skip is None else out + skip)


def token_embed(x, weight, bias=None, second=None, fp8=False):
    x = np.maximum(_dense(x, weight, bias, fp8), 0)
    return _roundings(fp8)[1](x if second is None else _dense(x, *second, fp8))


class _Layer:
    def __init__(self, kind, window, heads, table=None, eps=None, **pairs):
        self.kind, self.n, self.heads, self.pairs = kind, window, heads, pairs
        self.fp8, self.eps = kind == "fp8", EPS[kind] if eps is None else eps
        self.quantize, self.half = _roundings(self.fp8)
        self.table = np.zeros((heads, 1, 1)) if table is None else self.half(table)

    def dense(self, name, x):
        return _dense(x, *self.pairs[name], self.fp8)

    def norm(self, name, x):
        scale, bias = (self.half(0 if v is None else v) for v in self.pairs[name])
        if self.kind in ("swin", "hiera"):
            return layer_norm(x, scale, bias, self.eps)
        if self.fp8 or name == "norm1":
            x = x / np.sqrt((x**2).sum(-1, keepdims=True) + self.eps)
        return x * scale + bias

    def attend(self, u, apart=False):
        """`u` is one window, `[n, n, c]`."""
        d = len(self.pairs["projection"][0]) // self.heads
        qkv, outputs = self.dense("qkv", u).reshape(self.n, self.n, -1, self.heads, d), []
        for head, table in enumerate(self.table):
            parts = list(np.moveaxis(qkv[:, :, :, head], 2, 0))
            q = max_pool2(parts[0]) if "shortcut" in self.pairs else parts[0]
            k, v = parts[0 if self.fp8 else 1 % len(parts)].reshape(-1, d), parts[-1].reshape(-1, d)
            scores = self.quantize(q).reshape(-1, d) @ self.quantize(k).T
            if len(parts) == 1:
                weights = table
            elif self.kind in ("swin", "hiera"):
                weights = softmax(np.where(apart, -np.inf, scores / np.sqrt(d) + table))
            else:
                scores = self.half(scores + table)
                weights = exponential_b(scores) if self.fp8 else exponential_a(scores)
                weights = self.half(weights / weights.sum(-1, keepdims=True))
            outputs.append((weights @ self.half(v)).reshape(q.shape))
        return self.dense("projection", np.concatenate(outputs, -1))

    def padded_attention(self, x, ox, oy):
        """Swin pads, rolls and masks. Hiera only pads, also before the map if it has an offset."""
        (h, w), n, cell = x.shape[:2], self.n, 1 + ("shortcut" in self.pairs)
        top, left, roll = (0, 0, (oy, ox)) if self.kind == "swin" else (oy, ox, (0, 0))
        u = self.norm("norm1", x)
        u = np.pad(u, [(top, -(h + top) % n), (left, -(w + left) % n), (0, 0)])
        rows, columns = np.indices(u.shape[:2])
        regions = 2 * (rows < roll[0]) + (columns < roll[1])
        u, regions = (np.roll(a, np.negative(roll), (0, 1)) for a in (u, regions))
        out = np.zeros((len(u) // cell, u.shape[1] // cell, self.pairs["projection"][0].shape[1]))
        for y, i in np.ndindex(len(u) // n, u.shape[1] // n):
            here, side = np.s_[y * n : y * n + n, i * n : i * n + n], n // cell
            labels = regions[here].ravel()
            apart = self.kind == "swin" and labels[:, None] != labels
            out[y * side :, i * side :][:side, :side] = self.attend(u[here], apart)
        return np.roll(out, roll, (0, 1))[top // cell :, left // cell :][: h // cell, : w // cell]

    def reflected_attention(self, x, coarse, ox, oy):
        """The block's input, and its attention branch."""
        (h, w), n = x.shape[:2], self.n
        if coarse is not None:
            coarse = patch_expand(coarse, None, *self.pairs["expand"], self.fp8)
        results = np.zeros((2, *x.shape))
        for top in range(-oy, h, n):
            for left in range(-ox, w, n):
                ys, xs = range(top, top + n), range(left, left + n)
                tokens = x[np.ix_([reflect(y, h) for y in ys], [reflect(i, w) for i in xs])]
                if coarse is not None:
                    rows = [2 * reflect(y // 2, h // 2) + y % 2 for y in ys]
                    columns = [2 * reflect(i // 2, w // 2) + i % 2 for i in xs]
                    tokens = self.half(tokens + coarse[np.ix_(rows, columns)])
                both = np.stack([tokens, self.attend(self.norm("norm1", tokens))])
                inside = both[:, max(-top, 0) : h - top, max(-left, 0) : w - left]
                results[:, max(top, 0) : top + n, max(left, 0) : left + n] = inside
        return results

    def __call__(self, x, coarse, offset, scales):
        if embed := self.pairs.get("embed"):
            x = token_embed(x, *embed[0], *embed[1:], fp8=self.fp8)
        cell = 2 if {"shortcut", "expand", "merge"} & set(self.pairs) else 1
        ox, oy = (int(i) * cell % self.n for i in offset)
        if self.kind in ("swin", "hiera"):
            branch = self.padded_attention(x, ox, oy)
            if "shortcut" in self.pairs:
                x = max_pool2(self.dense("shortcut", self.norm("norm1", x)))
        else:
            x, branch = self.reflected_attention(x, coarse, ox, oy)
        x = x + scales[0] * branch
        if self.kind in ("swin", "hiera"):
            hidden = linear(self.norm("norm2", x), *self.pairs["up"], "gelu")
        else:
            hidden = gate(self.dense("up", self.norm("norm2", x)))
        return x + scales[1] * self.dense("down", hidden)


def window_block(x, offset=(0, 0), coarse=None, branch_scales=None, round_output=True, **weights):
    layer, batch = _Layer(**weights), x.shape[:-3]
    offset = np.broadcast_to(offset, (*batch, 2))
    scales = np.broadcast_to(1 if branch_scales is None else branch_scales, (*batch, 2))
    cell, width = 1 + ("shortcut" in weights), weights["down"][0].shape[1]
    y = np.zeros((*batch, x.shape[-3] // cell, x.shape[-2] // cell, width))
    for b in np.ndindex(*batch) if y.size else ():
        y[b] = layer(x[b], None if coarse is None else coarse[b], offset[b], scales[b])
    out = layer.quantize(y) if round_output else layer.half(y)
    return (out, patch_merge(y, *weights["merge"], layer.fp8)) if "merge" in weights else out

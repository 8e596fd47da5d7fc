"""Each op in float64 NumPy, written from its definition and sharing nothing with its reference."""

import math

import numpy as np

_erfc = np.vectorize(math.erfc, otypes=[float])
_ACTIVATIONS = {
    None: lambda x: x,
    "gelu": lambda x: x * _erfc(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
}


def _or_zero(x):
    return 0 if x is None else x


def _pair(x):
    return x if isinstance(x, tuple) else (x, x)


def layer_norm(x, scale, bias=None, eps=1e-6, gelu=False):
    if x.size:
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)
    return _ACTIVATIONS["gelu" if gelu else None](x * scale + _or_zero(bias))


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True, initial=-np.inf))
    return e / e.sum(-1, keepdims=True)


def linear(x, weight, bias=None, activation=None, norm=None, eps=1e-6, residual=None):
    x = x if norm is None else layer_norm(x, *norm, eps)
    return _ACTIVATIONS[activation](x @ weight + _or_zero(bias)) + _or_zero(residual)


def mlp(x, weight1, bias1, weight2, bias2, activation="gelu", residual=None, **norm):
    return linear(linear(x, weight1, bias1, activation, **norm), weight2, bias2, residual=residual)


def _group_norm(x, scale, bias, groups, eps):
    parts = [
        (part - part.mean((-3, -2, -1), keepdims=True))
        / np.sqrt(part.var((-3, -2, -1), keepdims=True) + eps)
        for part in np.split(x, groups, -1)
    ]
    return np.concatenate(parts, -1) * scale + _or_zero(bias)


def conv2d(x, kernel, bias=None, stride=1, padding=0, groups=1, activation=None, **more):
    (dy, dx), dense = _pair(more.get("dilation", 1)), kernel
    kernel = np.zeros(((len(dense) - 1) * dy + 1, (dense.shape[1] - 1) * dx + 1, *dense.shape[2:]))
    kernel[::dy, ::dx] = dense
    (kh, kw, ci, co), (sy, sx) = kernel.shape, _pair(stride)
    if padding == "SAME":
        sides = zip(x.shape[-3:-1], (kh, kw), (sy, sx), strict=True)
        totals = [max((math.ceil(n / s) - 1) * s + k - n, 0) for n, k, s in sides]
        padding = tuple((total // 2, total - total // 2) for total in totals)
    if "norm" in more and x.size:
        x = _group_norm(x, *more["norm"], more.get("norm_groups", 1), more.get("eps", 1e-5))
    x = _ACTIVATIONS[more.get("pre_activation")](x)
    margins = [(0, 0)] * (x.ndim - 3) + [*map(_pair, _pair(padding)), (0, 0)]
    x = np.pad(x, margins, more.get("padding_mode", "constant"))
    h, w = (x.shape[-3] - kh) // sy + 1, (x.shape[-2] - kw) // sx + 1
    out = np.zeros((*x.shape[:-3], h, w, co))
    for i, j, g in np.ndindex(kh, kw, groups):
        taps = x[..., i::sy, j::sx, g * ci : (g + 1) * ci][..., :h, :w, :]
        outputs = slice(g * co // groups, (g + 1) * co // groups)
        out[..., outputs] += taps @ kernel[i, j, :, outputs]
    return _ACTIVATIONS[activation](out + _or_zero(bias))


def patch_embed(pixels, kernel, bias=None, stride=4, padding=3, planar=False, position=None):
    x = np.moveaxis(pixels, -3, -1) if planar else pixels
    return conv2d(x, kernel, bias, stride, padding) + _or_zero(position)


def attention(q, k, v, scale=None, bias=None, mask=None, is_causal=False, key_valid=None):
    *batch, queries, heads, width = q.shape
    keys = k.shape[-3]
    shape = (*batch, heads, queries, keys)
    bias = np.broadcast_to(_or_zero(bias), shape)
    keep = np.broadcast_to(True if mask is None else mask, shape)
    valid = np.broadcast_to(True if key_valid is None else key_valid, (*batch, keys))
    out = np.zeros((*batch, queries, heads, v.shape[-1]))
    for b in np.ndindex(*batch):
        for h, i in np.ndindex(heads, queries):
            seen = keep[b][h, i] & valid[b] & (np.arange(keys) <= (i if is_causal else keys))
            scores = k[b][seen, h] @ q[b][i, h] * (scale or max(width, 1) ** -0.5)
            out[b][i, h] = softmax(scores + bias[b][h, i, seen]) @ v[b][seen, h]
    return out


def window_attention(qkv, window, scale=None, pad=None, pool_queries=False):
    *batch, rows, columns, _, heads, d = qkv.shape
    (wy, wx), cell = _pair(window), 1 + pool_queries
    out = np.zeros((*batch, rows // cell, columns // cell, heads, d))
    for b in np.ndindex(*batch):
        for y in range(0, rows, wy):
            for x in range(0, columns, wx):
                part = qkv[b][y : y + wy, x : x + wx]
                tokens = np.zeros((wy, wx, 3, heads, d)) + _or_zero(pad)
                tokens[: part.shape[0], : part.shape[1]] = part
                q = part[:, :, 0]
                if pool_queries:
                    q = np.max([q[i::2, j::2] for i in (0, 1) for j in (0, 1)], 0)
                k, v = (tokens[:, :, i].reshape(-1, heads, d) for i in (1, 2))
                result = attention(q.reshape(-1, heads, d), k, v, scale).reshape(q.shape)
                out[b][y // cell :, x // cell :][: len(q), : q.shape[1]] = result
    return out


def memory_attention(
    q, source, v, weight, bias, row_angles, column_angles, maps, key_valid=None, scale=None
):
    """A pair of channels is a complex number, and a rotation its product with e^(i angle)."""
    keys = np.ascontiguousarray(source @ weight + _or_zero(bias)).view(complex)
    for token, (_, y, x) in enumerate(np.ndindex(maps, len(row_angles), len(column_angles))):
        keys[..., token, :] *= np.exp(1j * np.concatenate([column_angles[x], row_angles[y]]))
    q, k, v = (x[..., None, :] for x in (q, keys.view(float), v))
    return attention(q, k, v, scale, key_valid=key_valid)[..., 0, :]


def window_partition(x, window):
    *batch, h, w, c = x.shape
    across = math.ceil(w / window)
    out = np.zeros((*batch, math.ceil(h / window) * across, window, window, c))
    for y, i in np.ndindex(h, w):
        out[..., y // window * across + i // window, y % window, i % window, :] = x[..., y, i, :]
    return out


def window_unpartition(windows, size):
    side = windows.shape[-2]
    y, x = np.indices(size)
    return windows[..., y // side * math.ceil(size[1] / side) + x // side, y % side, x % side, :]


def max_pool2(x, channels=(0, None)):
    return np.max([x[..., i::2, j::2, slice(*channels)] for i in (0, 1) for j in (0, 1)], 0)


def upsample_add(lateral, coarse):
    return lateral + coarse.repeat(2, -3).repeat(2, -2)


def add(a, b):
    return a + b


def rope(x, cos, sin, rotated=None):
    out = x.copy()
    for r in range(x.shape[-2])[:rotated]:
        c, s, a, b = cos[r % len(cos)], sin[r % len(cos)], x[..., r, ::2], x[..., r, 1::2]
        out[..., r, ::2] = a * c[::2] - b * s[::2]
        out[..., r, 1::2] = b * c[1::2] + a * s[1::2]
    return out


def deformable_attention(
    value, level_shapes, locations, weights, points_per_level=None, sampling="bilinear", **_
):
    """Each pixel's share is a tent function of its distance, so no corner is ever picked."""
    if points_per_level is None:
        points_per_level = [weights.shape[-1]] * len(level_shapes)
        weights = weights.reshape(*weights.shape[:-2], sum(points_per_level))
        locations = locations.reshape(*weights.shape, 2)
    out, pixel, point = 0, 0, 0
    for (h, w), count in zip(level_shapes, points_per_level, strict=True):
        shares = []
        for axis, size in ((1, h), (0, w)):
            at = locations[..., point : point + count, axis, None] * size
            if sampling == "discrete":
                shares.append(1.0 * (np.clip(np.floor(at + 0.5), 0, size - 1) == np.arange(size)))
            else:
                shares.append(np.maximum(1 - np.abs(at - 0.5 - np.arange(size)), 0))
        down = shares[0] * weights[..., point : point + count, None]
        mixture = down.swapaxes(-1, -2) @ shares[1]
        mixture = mixture.reshape(*mixture.shape[:-2], h * w).swapaxes(-2, -3)
        level = value[..., pixel : pixel + h * w, :, :].swapaxes(-2, -3)
        out = out + (mixture @ level).swapaxes(-2, -3)
        pixel, point = pixel + h * w, point + count
    return out


def fused_deformable_attention(
    query,
    value,
    reference_points,
    level_shapes,
    points_per_level,
    offsets,
    logits,
    output=None,
    offset_scale=0.5,
    **options,
):
    counts = np.broadcast_to(points_per_level, len(level_shapes))
    heads, width = value.shape[-2:]
    shape = (*query.shape[:-1], heads, counts.sum())
    locations = linear(query, *offsets).reshape(*shape, 2)
    for t, level in enumerate(np.repeat(range(len(counts)), counts)):
        reference = reference_points[..., None, level % reference_points.shape[-2], :]
        if reference.shape[-1] == 4:
            locations[..., t, :] *= offset_scale * reference[..., 2:] / counts[level]
        else:
            locations[..., t, :] /= level_shapes[level][::-1]
        locations[..., t, :] += reference[..., :2]
    weights = softmax(linear(query, *logits).reshape(shape))
    out = deformable_attention(value, level_shapes, locations, weights, counts, **options)
    out = out.reshape(*query.shape[:-1], heads * width)
    return out if output is None else linear(out, *output)


def adaptive_avg_pool(x, size, planar=False):
    x = np.moveaxis(x, -3, -1) if planar else x
    (h, w), (rows, columns) = x.shape[-3:-1], _pair(size)
    out = np.zeros((*x.shape[:-3], rows, columns, x.shape[-1]))
    for y, i in np.ndindex(rows, columns):
        down = slice(math.floor(y * h / rows), math.ceil((y + 1) * h / rows))
        across = slice(math.floor(i * w / columns), math.ceil((i + 1) * w / columns))
        out[..., y, i, :] = x[..., down, across, :].mean((-3, -2))
    return out


def rope2d(x, periods, heads, planar=False):
    x = np.moveaxis(x, -3, -1) if planar else x
    (h, w), out = x.shape[-3:-1], np.zeros(x.shape)
    for y, i in np.ndindex(h, w):
        turns = np.concatenate([((2 * y + 1) / h - 1) / periods, ((2 * i + 1) / w - 1) / periods])
        halves = x[..., y, i, :].reshape(*x.shape[:-3], heads, 2, len(turns))
        z = (halves[..., 0, :] + 1j * halves[..., 1, :]) * np.exp(2j * np.pi * turns)
        out[..., y, i, :] = np.stack([z.real, z.imag], -2).reshape(*x.shape[:-3], x.shape[-1])
    return out


def _dilated_window(pixel, fine, step, kernel_size, border):
    """NATTEN's rule: the nearest pixels that are a multiple of `step` away."""
    if border == "zero":
        return pixel + step * (np.arange(kernel_size) - kernel_size // 2)
    members = np.arange(pixel % step, fine, step)
    return members[np.argsort(abs(members - pixel), kind="stable")[:kernel_size]]


def neighborhood_upsample(q, k, v, kernel_size, border="shift"):
    """Enlarges the keys and values to the fine map, with zeros around it, and attends there."""
    sides = list(zip(q.shape[-4:-2], k.shape[-4:-2], strict=True))
    for axis, (fine, coarse) in zip((-4, -3), sides, strict=True):
        centres = np.arange(fine, dtype="f4") + 0.5  # PyTorch's `nearest-exact` works in f32.
        nearest = (centres * (np.float32(coarse) / np.float32(fine))).astype(int)
        k, v = (
            np.concatenate([x.take(nearest, axis), 0 * x.take([0], axis)], axis) for x in (k, v)
        )
    out = np.zeros((*q.shape[:-1], v.shape[-1]))
    windows = [
        [_dilated_window(i, fine, fine // coarse, kernel_size, border) for i in range(fine)]
        for fine, coarse in sides
    ]
    for y, x in np.ndindex(q.shape[-4:-2]):
        rows = windows[0][y].clip(-1, sides[0][0]).repeat(kernel_size)
        columns = np.tile(windows[1][x].clip(-1, sides[1][0]), kernel_size)
        scores = (k[..., rows, columns, :, :] * q[..., y, x, None, :, :]).sum(-1).swapaxes(-1, -2)
        weights = softmax(scores / math.sqrt(max(q.shape[-1], 1))).swapaxes(-1, -2)
        out[..., y, x, :, :] = (weights[..., None] * v[..., rows, columns, :, :]).sum(-3)
    return out


def bilinear(x, uv):
    """Samples `[*b, h, w, heads, c]` at clamped points. A pixel's share is a tent function."""
    down, across = (
        np.maximum(1 - abs((uv[..., axis, None] * n - 0.5).clip(0, n - 1) - np.arange(n)), 0)
        for axis, n in ((1, x.shape[-4]), (0, x.shape[-3]))
    )
    return np.einsum(
        "...ny,...nx,...yxhc->...nhc", down, across, x, optimize=bool(x.size and uv.size)
    )


def neighborhood_sample(q, k, v, uv, **window):
    return bilinear(neighborhood_upsample(q, k, v, **window), uv)


def _mirrored(x, size, align_corners):
    low, high = (0, size - 1) if align_corners else (-0.5, size - 0.5)
    flips, rest = divmod(abs(x - low), high - low) if high > low else (0, 0)
    return high - rest if flips % 2 else low + rest


def _pixel_weights(x, size, mode="bilinear", padding_mode="zeros", align_corners=False):
    """What each pixel of an axis weighs in the sample at `x`."""

    def padded(x):
        x = _mirrored(x, size, align_corners) if padding_mode == "reflection" else x
        return x if padding_mode == "zeros" else min(max(x, 0), size - 1)

    def cubic(t):
        return 1.25 * t**3 - 2.25 * t**2 + 1 if t <= 1 else -0.75 * (t**3 - 5 * t**2 + 8 * t - 4)

    if mode == "bilinear":
        return np.maximum(1 - abs(padded(x) - np.arange(size)), 0)
    if mode == "nearest":
        return 1.0 * (np.rint(padded(x)) == np.arange(size))
    taps = math.floor(x) + np.arange(-1, 3)
    return sum(cubic(abs(x - tap)) * (padded(tap) == np.arange(size)) for tap in taps)


def grid_sample(x, grid, normalized=True, **options):
    rank, aligns = grid.shape[-1], options.get("align_corners", False)
    batch, out = x.ndim - rank - 1, np.zeros((*grid.shape[:-1], x.shape[-1]))
    for index in np.ndindex(grid.shape[:-1]):
        value = x[index[:batch]]
        for place in grid[index][::-1]:
            size = len(value)
            if normalized:
                place = (place + 1) / 2 * (size - 1) if aligns else ((place + 1) * size - 1) / 2
            value = np.tensordot(_pixel_weights(place, size, **options), value, 1)
        out[index] = value
    return out


def deform_conv2d(x, offsets, kernel, bias=None, mask=None, groups=1, **options):
    stride, padding, dilation = (
        np.array(_pair(options.get(name, default)))
        for name, default in (("stride", 1), ("padding", 0), ("dilation", 1))
    )
    *_, sets, taps, _ = offsets.shape
    patches = np.zeros((*offsets.shape[:-3], taps, sets, x.shape[-1] // sets))
    for index in np.ndindex(offsets.shape[:-1]):
        *item, i, j, group, tap = index
        within = np.array(divmod(tap, kernel.shape[1]))
        place = (i, j) * stride - padding + within * dilation + offsets[index][::-1]
        down, across = map(_pixel_weights, place, x.shape[-3:-1])
        part = np.split(x[*item][down > 0][:, across > 0], sets, -1)[group]
        sample = np.einsum("h,w,hwc->c", down[down > 0], across[across > 0], part)
        patches[*item, i, j, tap, group] = sample * (1 if mask is None else mask[index])
    patches = patches.reshape(*patches.shape[:-2], groups, kernel.shape[2])
    parts = np.split(kernel.reshape(taps, *kernel.shape[2:]), groups, -1)
    outs = [np.tensordot(patches[..., g, :], part, 2) for g, part in enumerate(parts)]
    return np.concatenate(outs, -1) + _or_zero(bias)


def roi_align(x, boxes, size, scale=1.0, samples=2, aligned=True):
    def means(start, end, bins, pixels):
        width = (end - start if aligned else max(end - start, 1)) / bins
        count, weights = samples or math.ceil(width), np.zeros((bins, pixels))
        for i, j in np.ndindex(bins, count):
            if -1 <= (place := start + (i + (j + 0.5) / count) * width) <= pixels:
                weights[i] += _pixel_weights(place, pixels, padding_mode="border") / count
        return weights

    out = np.zeros((*boxes.shape[:-1], *_pair(size), x.shape[-1]))
    for index in np.ndindex(boxes.shape[:-1]):
        x0, y0, x1, y1 = boxes[index] * scale - 0.5 * aligned
        if x0 <= x1 and y0 <= y1:
            down, across = map(means, (y0, x0), (y1, x1), _pair(size), x.shape[-3:-1])
            out[index] = across @ np.tensordot(down, x[index[:-1]], 1)
    return out


def nms(boxes, scores, iou_threshold, limit, classes=None, min_score=-np.inf):
    out = np.full((*scores.shape[:-1], limit), -1)
    for item in np.ndindex(scores.shape[:-1]):
        own, kept = boxes[item], []
        areas = (own[:, 2:] - own[:, :2]).clip(0).prod(1)
        for i in np.argsort(-scores[item], kind="stable"):
            rivals = [j for j in kept if classes is None or classes[item][i] == classes[item][j]]
            sides = np.minimum(own[rivals, 2:], own[i, 2:]) - np.maximum(
                own[rivals, :2], own[i, :2]
            )
            shared = sides.clip(0).prod(1)
            is_out = (shared > iou_threshold * (areas[rivals] + areas[i] - shared)).any()
            if scores[item][i] >= min_score and not is_out and len(kept) < limit:
                kept.append(i)
        out[item][: len(kept)] = kept
    return out


def _natten_axis(size, side, dilation, stride, is_causal):
    """Whether each query sees each key, by NATTEN's rule, and the entry of the bias for the two."""
    sees, entries = np.zeros((size, size), bool), np.zeros((size, size), int)
    for query in range(size):
        group = list(range(query % dilation, size, dilation))
        i = group.index(query)
        leader = min(
            i // stride * stride + (stride - 1 if is_causal else stride // 2), len(group) - 1
        )
        centre = min(max(leader, side // 2), len(group) - 1 - (side - 1) // 2)
        for j, key in enumerate(group):
            is_near = -(side // 2) <= j - centre <= (side - 1) // 2
            sees[query, key] = (j <= i and leader - j < side) if is_causal else is_near
            entries[query, key] = (j - i + side - 1) * sees[query, key]
    return sees, entries


def neighborhood_attention(q, k, v, kernel_size, scale=None, bias=None, **options):
    """Dense attention under a mask."""
    rank, defaults = len(kernel_size), {"dilation": 1, "stride": 1, "is_causal": False}
    sizes, batch = q.shape[-rank - 2 : -2], q.shape[: -rank - 2]
    each = [np.broadcast_to(options.get(name, x), rank) for name, x in defaults.items()]
    axes = list(map(_natten_axis, sizes, kernel_size, *each))
    places = [np.ix_(at, at) for at in np.indices(sizes).reshape(rank, -1)]
    sees = np.all([axis[0][at] for axis, at in zip(axes, places, strict=True)], 0)
    entries = [axis[1][at] for axis, at in zip(axes, places, strict=True)]
    q, k, values = (x.reshape(*batch, len(sees), *x.shape[-2:]) for x in (q, k, v))
    scores = np.einsum("...qhd,...khd->...hqk", q, k) * (scale or q.shape[-1] ** -0.5)
    weights = softmax(np.where(sees, scores + (0 if bias is None else bias[:, *entries]), -np.inf))
    return np.einsum("...hqk,...khe->...qhe", weights, values).reshape(v.shape)

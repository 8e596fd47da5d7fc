"""NAF in PyTorch, with the official model's tensor names. It shares nothing with jaxops."""

import math

import torch
from torch import nn
from torch.nn import functional


def _conv(inputs, outputs, side):
    return nn.Conv2d(inputs, outputs, side, padding=side // 2, padding_mode="reflect")


class Block(nn.Module):
    def __init__(self, width, side):
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(8, width), _conv(width, width, side)
        self.norm2, self.conv2 = nn.GroupNorm(8, width), _conv(width, width, side)

    def forward(self, x):
        x = self.conv1(functional.silu(self.norm1(x), inplace=True))
        return self.conv2(functional.silu(self.norm2(x), inplace=True))


class Rope(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.register_buffer("periods", 100 ** (torch.arange(count) / count))

    def forward(self, x):
        """`x` is `[h, w, heads, d]`."""
        centres = torch.meshgrid(
            [(2 * torch.arange(n) + 1) / n - 1 for n in x.shape[:2]], indexing="ij"
        )
        angles = torch.cat([2 * math.pi * c[..., None, None] / self.periods for c in centres], -1)
        (a, b), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
        return torch.cat([(a * cos).addcmul_(b, sin, value=-1), (b * cos).addcmul_(a, sin)], -1)


class ImageEncoder(nn.Module):
    def __init__(self, channels, heads):
        super().__init__()
        width = channels // 2
        self.encoder, self.sem_encoder = (
            nn.Sequential(_conv(3, width, side), Block(width, side), Block(width, side))
            for side in (1, 3)
        )
        self.rope, self.heads = Rope(channels // heads // 4), heads

    def forward(self, image, size):
        x, (h, w) = image.permute(2, 0, 1)[None], image.shape[:2]  # Channels stay last in memory.
        if h > 4 * size[0] or w > 4 * size[1]:
            x = functional.interpolate(x, [min(n, 4 * min(size)) for n in (h, w)], mode="bilinear")
        x = torch.cat([self.encoder(x), self.sem_encoder(x)], 1)
        x = x if x.shape[2:] == size else functional.adaptive_avg_pool2d(x, size)
        return self.rope(x[0].permute(1, 2, 0).unflatten(2, (self.heads, -1)))


def nearest_exact(fine, coarse):
    """The coarse pixel that PyTorch copies to each fine one, in a map with channels last."""
    indices = torch.arange(coarse).float().expand(1, 8, 2, -1)
    indices = indices.contiguous(memory_format=torch.channels_last)
    return functional.interpolate(indices, (2, fine), mode="nearest-exact")[0, 0, 0].long()


def _taps(fine, coarse, side):
    """NATTEN's dilated windows on the enlarged map, as indices of the coarse one."""
    step, windows = fine // coarse, []
    for pixel in range(fine):
        members = range(pixel % step, fine, step)
        start = min(max(pixel // step - side // 2, 0), len(members) - side)
        windows.append(list(members[start : start + side]))
    return nearest_exact(fine, coarse)[torch.tensor(windows)]


class Naf(nn.Module):
    """For one image `[h, w, 3]` and its features `[y, x, c]`."""

    def __init__(self, channels=256, heads=4, side=9, attention_heads=None):
        super().__init__()
        self.image_encoder = ImageEncoder(channels, heads)
        self.side, self.heads = side, attention_heads or heads

    def _at_pixels(self, image, features, size, ys, xs):
        """Pixels that have one window are attended together, so no window is gathered twice."""
        q, (h, w) = self.image_encoder(image, size), features.shape[:2]
        q = q.flatten(2).unflatten(2, (self.heads, -1))
        k = functional.adaptive_avg_pool2d(q.flatten(2).permute(2, 0, 1)[None], (h, w))[0]
        k, v = (x.unflatten(2, (q.shape[2], -1)) for x in (k.permute(1, 2, 0), features))
        rows, row_of = _taps(size[0], h, self.side).unique(dim=0, return_inverse=True)
        columns, column_of = _taps(size[1], w, self.side).unique(dim=0, return_inverse=True)
        windows, order = (row_of[ys] * len(columns) + column_of[xs]).sort()
        windows, counts = windows.unique_consecutive(return_counts=True)
        out = features.new_empty(len(ys), features.shape[2])
        for window, pixels in zip(windows.tolist(), order.split(counts.tolist()), strict=True):
            taps = rows[window // len(columns), :, None], columns[window % len(columns)]
            parts = q[ys[pixels], xs[pixels]], k[taps].flatten(0, 1), v[taps].flatten(0, 1)
            queries, keys, values = (x.transpose(0, 1) for x in parts)
            weights = (queries @ keys.mT / math.sqrt(q.shape[3])).softmax(-1)
            out[pixels] = (weights @ values).transpose(0, 1).flatten(1)
        return out

    def upsample(self, image, features, size):
        ys, xs = torch.cartesian_prod(*map(torch.arange, size)).T
        return self._at_pixels(image, features, size, ys, xs).unflatten(0, size)

    def sample(self, image, features, uv, size):
        last = torch.tensor(size[::-1]) - 1
        at = (uv * (last + 1) - 0.5).clamp(min=0).minimum(last)
        offsets = torch.tensor([(0, 0), (1, 0), (0, 1), (1, 1)])
        xs, ys = (at.long()[:, None] + offsets).minimum(last).flatten(0, 1).T
        weights = torch.where(offsets > 0, at.frac()[:, None], 1 - at.frac()[:, None]).prod(-1)
        corners = self._at_pixels(image, features, size, ys, xs).unflatten(0, (-1, 4))
        return (weights[:, None] @ corners)[:, 0]


def random_model(*sizes):
    torch.manual_seed(0)
    model = Naf(*sizes).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        weight += 0.3 * torch.randn_like(weight) if "norm" in name else 2 * weight
    return model.to(memory_format=torch.channels_last)

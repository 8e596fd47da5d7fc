"""The transformer block."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxops import ops
from jaxops._core import options
from jaxops._core.broadcast import added
from jaxops._core.pytree import pytree, static
from jaxops._core.selection import Implementation, scope
from jaxops.nn._attention import MultiHeadAttention, SelfAttention, Window
from jaxops.nn._dense import Linear, Mlp, with_gain, with_last_gain
from jaxops.nn._dropout import drop_items, dropout, split_key
from jaxops.nn._neighborhood import NeighborhoodAttention
from jaxops.nn._norms import LayerNorm
from jaxops.ops._math import Activation

_NAME = "TransformerBlock"
# Up to these sizes, one kernel for a whole block of windows beats four.
_FUSED_WINDOW, _FUSED_CHANNELS = 8, 256


def add_branch(
    branch: Callable[..., Array],
    skip: Array,
    key: Array | None,
    rate: float,
    drop_rate: float = 0.0,
    item_rank: int = 2,
) -> Array:
    """`skip + branch()`, with dropout and stochastic depth on the branch.

    `branch` takes a `key` for its own dropout, and a `residual`, which it adds in its last kernel.
    """
    own, for_elements, for_items = split_key(key, 3)
    if key is None or not (rate or drop_rate):
        return branch(residual=skip, key=own)
    dropped = dropout(branch(residual=None, key=own), rate, for_elements)
    return added(drop_items(dropped, drop_rate, for_items, item_rank), skip)


@pytree
class TransformerBlock:
    """Self-attention and then an MLP, each with a norm and a residual.

    Attributes:
      shortcut: For an attention that pools: takes the normalised input to its width.
      attention_gain, mlp_gain: Multiply each channel of a branch, as LayerScale does.
      norm_first: Whether each norm comes before its branch, or else after the sum, as in BERT.
      dropout: The rate for each branch's result.
      drop_rate: How often a whole branch is dropped, for each item of the batch.
    """

    attention_norm: LayerNorm
    attention: SelfAttention | MultiHeadAttention | NeighborhoodAttention
    mlp_norm: LayerNorm
    mlp: Mlp
    shortcut: Linear | None = None
    attention_gain: Float[Array, "c"] | None = None
    mlp_gain: Float[Array, "c"] | None = None
    norm_first: bool = static(default=True)
    dropout: float = static(default=0.0)
    drop_rate: float = static(default=0.0)

    @classmethod
    def init(
        cls,
        key: Array,
        channels: int,
        *,
        heads: int,
        hidden: int | None = None,
        activation: Activation = "gelu",
        gated: bool = False,
        bias: bool = True,
        eps: float = 1e-6,
        norm_first: bool = True,
        layer_scale: float | None = None,
        window: Window = None,
        pool_to: int | None = None,
        kernel_size: Sequence[int] | None = None,
        dilation: int | Sequence[int] = 1,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        drop_rate: float = 0.0,
    ) -> Self:
        """Makes a block with random weights.

        Args:
          hidden: The MLP's width; four times the channels unless given.
          activation, gated: See `Mlp`.
          bias: False leaves out the biases of all layers and norms.
          layer_scale: What the gains start at. Unless it is given, there are none.
          window, pool_to: See `SelfAttention`. Hiera's blocks have them.
          kernel_size, dilation: Give it a `NeighborhoodAttention`, as in NAT and DiNAT.
          dropout: The rate for the MLP's hidden layer and for each branch's result.
          attention_dropout: The rate for the attention weights.
          drop_rate: That of stochastic depth.
        """
        if pool_to is not None and not options.flag(_NAME, "norm_first", norm_first):
            raise ValueError(f"{_NAME}: `pool_to` needs `norm_first`.")
        keys, width = jax.random.split(key, 3), channels if pool_to is None else pool_to
        form: dict[str, Any] = {"heads": heads, "bias": bias}
        attention: SelfAttention | NeighborhoodAttention
        if kernel_size is None and dilation == 1:
            form |= {"window": window, "pool_to": pool_to, "dropout": attention_dropout}
            attention = SelfAttention.init(keys[0], channels, **form)
        elif window is None and pool_to is None and not attention_dropout:
            form |= {"kernel_size": kernel_size, "dilation": dilation}
            attention = NeighborhoodAttention.init(keys[0], channels, **form)
        else:
            raise ValueError(
                f"{_NAME}: a `kernel_size` takes no `window`, `pool_to` or `attention_dropout`."
            )
        hidden = 4 * width if hidden is None else hidden

        def gain() -> Array | None:
            if layer_scale is None:
                return None
            return jnp.full(width, options.real(_NAME, "layer_scale", layer_scale), "f4")

        return cls(
            LayerNorm.init(None, channels, eps=eps, bias=bias),
            attention,
            LayerNorm.init(None, width, eps=eps, bias=bias),
            Mlp.init(
                keys[1],
                width,
                hidden,
                activation=activation,
                gated=gated,
                bias=bias,
                dropout=dropout,
            ),
            None if pool_to is None else Linear.init(keys[2], channels, width, bias=bias),
            gain(),
            gain(),
            options.flag(_NAME, "norm_first", norm_first),
            options.rate(_NAME, "dropout", dropout),
            options.rate(_NAME, "drop_rate", drop_rate),
        )

    def __call__(
        self,
        x: Float[Array, "*b n c"],
        *,
        key: Array | None = None,
        implementation: Implementation = None,
        **attention: Any,
    ) -> Float[Array, "*b n c"]:
        """Runs the block on sequences or, if it has a `window` or a `kernel_size`, on maps.

        Args:
          key: Turns dropout and stochastic depth on.
          attention: Keywords for it, such as `mask`, `key_valid`, `is_causal` and `rotate`.
        """
        with scope(implementation):
            if key is None and not attention and (packed := self._packed()) is not None:
                return ops.window_block(x, packed)
            first, second = split_key(key, 2)
            return self.feed_forward(self.attend(x, key=first, **attention), key=second)

    def attend(self, x: Array, *, key: Array | None = None, **attention: Any) -> Array:
        """The first half of a call. A decoder's cross-attention goes between the two."""
        skip = x
        if self.shortcut is not None:
            skip = ops.max_pool2(self.shortcut(x, norm=self.attention_norm))
        layer = replace(
            self.attention, output=with_gain(self.attention.output, self.attention_gain)
        )
        return self._sublayer(partial(layer, x, **attention), self.attention_norm, skip, key)

    def feed_forward(self, x: Array, *, key: Array | None = None) -> Array:
        """The second half of a call."""
        mlp = with_last_gain(self.mlp, self.mlp_gain)
        return self._sublayer(partial(mlp, x), self.mlp_norm, x, key)

    @property
    def _window(self) -> Window:
        return self.attention.window if isinstance(self.attention, SelfAttention) else None

    def _sublayer(self, branch: Callable, norm: LayerNorm, skip: Array, key: Array | None) -> Array:
        axes = 1 if self._window is None else 2
        if isinstance(self.attention, NeighborhoodAttention):
            axes = len(self.attention.kernel_size)
        rates = self.dropout, self.drop_rate, axes + 1
        if self.norm_first:
            return add_branch(partial(branch, norm=norm), skip, key, *rates)
        return norm(add_branch(branch, skip, key, *rates))

    def _packed(self) -> ops.WindowWeights | None:
        """The weights for `ops.window_block`, if that computes this block, and is the faster."""
        attention, window, (up, *_, down) = self.attention, self._window, self.mlp.layers
        if not isinstance(attention, SelfAttention) or not isinstance(window, int):
            return None
        layers = attention.qkv, attention.output, up, down
        is_hiera = (
            self.norm_first
            and not attention.pools
            and self.attention_norm.eps == self.mlp_norm.eps
            and (len(self.mlp.layers), self.mlp.activation, self.mlp.gated) == (2, "gelu", False)
            and not any(layer.int8 for layer in layers)
        )
        if not is_hiera or window > _FUSED_WINDOW or len(up.weight) > _FUSED_CHANNELS:
            return None
        return ops.pack_window_weights(
            kind="hiera",
            window=window,
            heads=attention.heads,
            norm1=(self.attention_norm.scale, self.attention_norm.bias),
            qkv=attention.qkv,
            projection=with_gain(attention.output, self.attention_gain),
            norm2=(self.mlp_norm.scale, self.mlp_norm.bias),
            up=up,
            down=with_gain(down, self.mlp_gain),
            eps=self.attention_norm.eps,
        )

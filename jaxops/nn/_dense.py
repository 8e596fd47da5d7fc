"""Dense layers."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxops import ops
from jaxops._core import options
from jaxops._core.broadcast import scaled
from jaxops._core.pytree import pytree, static
from jaxops._core.selection import Implementation, scope
from jaxops._core.sharding.placement import gathered
from jaxops.nn._dropout import dropout, split_key
from jaxops.nn._norms import LayerNorm
from jaxops.ops._int8 import Int8Weight, as_floats
from jaxops.ops._math import Activation, activate, activation_code

Tree = TypeVar("Tree")


def _fused(norm: LayerNorm | None) -> dict[str, Any]:
    if not isinstance(norm, LayerNorm | None):
        raise TypeError(
            f"The `norm` of a dense layer must be a LayerNorm, got {type(norm).__name__}."
        )
    return {} if norm is None else {"norm": (norm.scale, norm.bias), "eps": norm.eps}


@pytree
class Linear:
    """A dense layer. It unpacks as the (weight, bias) that the ops take.

    Attributes:
      int8: Whether it multiplies in 8 bits; see `ops.linear`.
    """

    weight: Float[Array, "k n"]
    bias: Float[Array, "n"] | None = None
    int8: bool = static(default=False)

    @classmethod
    def init(cls, key: Array, inputs: int, outputs: int, *, bias: bool = True) -> Self:
        """Starts with Glorot's uniform weights, and a bias of 0."""
        inputs = options.integer("Linear", "inputs", inputs, 1)
        outputs = options.integer("Linear", "outputs", outputs, 1)
        weight = jax.nn.initializers.xavier_uniform()(key, (inputs, outputs), jnp.float32)
        return cls(
            weight, jnp.zeros(outputs, "f4") if options.flag("Linear", "bias", bias) else None
        )

    def __iter__(self) -> Iterator[Any]:
        return iter((self.weight, self.bias))

    def __len__(self) -> int:
        return 2

    def __getitem__(self, index: int) -> Any:
        return tuple(self)[index]

    def __call__(
        self,
        x: Float[Array, "*b k"],
        *,
        norm: LayerNorm | None = None,
        activation: Activation = None,
        residual: Float[Array, "*#b n"] | None = None,
        implementation: Implementation = None,
    ) -> Float[Array, "*b n"]:
        """Computes `activation(norm(x) @ weight + bias) + residual` in one pass."""
        return ops.linear(
            x,
            self.weight,
            self.bias,
            activation=activation,
            residual=residual,
            int8=self.int8,
            implementation=implementation,
            **_fused(norm),
        )


def composed(first: Linear, second: Linear) -> Linear:
    """The one layer that does what two do in turn."""
    bias = second.bias if first.bias is None else second(first.bias)
    return Linear(ops.linear(as_floats(first.weight), as_floats(second.weight)), bias)


def with_gain(layer: Linear, gain: Array | None) -> Linear:
    """The layer whose outputs are multiplied by `gain`, which spares a pass over them."""
    if gain is None:
        return layer
    layer, gain = gathered((layer, gain))
    # The int8 codes of a packed weight stay as they are, since its scale takes the gain.
    return jax.tree.map(lambda x: x if x.dtype == jnp.int8 else scaled(x, gain), layer)


def with_int8(tree: Tree, int8: bool = True) -> Tree:
    """A copy of a block or model in which every `Linear` multiplies in 8 bits, or none does."""
    int8 = options.flag("with_int8", "int8", int8)

    def change(layer: Linear) -> Linear:
        return replace(layer, weight=layer.weight if int8 else as_floats(layer.weight), int8=int8)

    return _map_layers(change, tree)


def pack_int8(tree: Tree) -> Tree:
    """A copy of a block or model whose int8 layers have their weights rounded once and for all.

    It is for inference: its calls round no weights, but it cannot be trained or saved.
    """

    def pack(layer: Linear) -> Linear:
        if not layer.int8 or isinstance(layer.weight, Int8Weight):
            return layer
        packed: Any = Int8Weight.of(layer.weight)
        return replace(layer, weight=packed)

    return _map_layers(pack, tree)


def _map_layers(function: Callable[[Linear], Linear], tree: Tree) -> Tree:
    return jax.tree.map(
        lambda node: function(node) if isinstance(node, Linear) else node,
        tree,
        is_leaf=lambda node: isinstance(node, Linear),
    )


@pytree
class Mlp:
    """Two or more dense layers, with the activation between them.

    Attributes:
      gated: Whether each hidden layer is twice as wide, and gives its activated first half times
        its second half. With "silu", that is SwiGLU.
      dropout: The rate for the hidden layers.
    """

    layers: tuple[Linear, ...]
    activation: Activation = static(default="gelu")
    gated: bool = static(default=False)
    dropout: float = static(default=0.0)

    @classmethod
    def init(
        cls,
        key: Array,
        inputs: int,
        hidden: int | Sequence[int],
        outputs: int | None = None,
        *,
        activation: Activation = "gelu",
        gated: bool = False,
        bias: bool = True,
        dropout: float = 0.0,
    ) -> Self:
        """`hidden` is one width or several. There are as many `outputs` as inputs unless given."""
        given = hidden if isinstance(hidden, Sequence) and hidden else [hidden]
        middle = [options.integer("Mlp", "hidden", width, 1) for width in given]
        activation_code("Mlp", activation)
        factor = 2 if options.flag("Mlp", "gated", gated) else 1
        *keys, last = jax.random.split(key, len(middle) + 1)
        sizes = zip(keys, itertools.pairwise([inputs, *middle]), strict=True)
        layers = [Linear.init(key, n, factor * m, bias=bias) for key, (n, m) in sizes]
        down = Linear.init(last, middle[-1], inputs if outputs is None else outputs, bias=bias)
        return cls((*layers, down), activation, gated, options.rate("Mlp", "dropout", dropout))

    def __call__(
        self,
        x: Float[Array, "*b k"],
        *,
        norm: LayerNorm | None = None,
        residual: Float[Array, "*#b n"] | None = None,
        key: Array | None = None,
        implementation: Implementation = None,
    ) -> Float[Array, "*b n"]:
        """Computes `mlp(norm(x)) + residual`. A `key` turns dropout on.

        Without a gate or dropout, the last hidden layer is never stored.
        """
        *early, up, down = self.layers
        *keys, last = split_key(key if self.dropout else None, len(early) + 1)
        with scope(implementation):
            for layer, key in zip(early, keys, strict=True):
                x, norm = self._hidden(layer, x, norm, key), None
            if self.gated or last is not None or up.int8 != down.int8:
                return down(self._hidden(up, x, norm, last), residual=residual)
            fused = {"activation": self.activation, "residual": residual, **_fused(norm)}
            return ops.mlp(x, up.weight, up.bias, down.weight, down.bias, int8=up.int8, **fused)

    def _hidden(self, layer: Linear, x: Array, norm: LayerNorm | None, key: Array | None) -> Array:
        if self.gated:
            gate, value = jnp.split(layer(x, norm=norm), 2, -1)
            x = activate(gate, activation_code("Mlp", self.activation)) * value
        else:
            x = layer(x, norm=norm, activation=self.activation)
        return dropout(x, self.dropout, key)


def with_last_gain(mlp: Mlp, gain: Array | None) -> Mlp:
    return replace(mlp, layers=(*mlp.layers[:-1], with_gain(mlp.layers[-1], gain)))

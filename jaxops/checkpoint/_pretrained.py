"""What every model that transformers also has can do with checkpoints."""

import os
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any, ClassVar, Self

import jax
import numpy as np

from jaxops._core import options
from jaxops.checkpoint import _tensors
from jaxops.checkpoint._folder import Checkpoint
from jaxops.checkpoint._names import Entry
from jaxops.checkpoint._settings import Config, without

# A model may differ from its checkpoint in these, which say only how it is run or trained.
_RUN_SETTINGS = ("int8", "drop_rate", "dropout", "attention_dropout", "size", "tokenizer", "loss")


class Pretrained:
    """A model is its settings, an `init`, and a table of its tensors' names.

    A subclass gives those three, and says how a configuration gives the settings.
    """

    _TITLE: ClassVar[str]  # For errors.
    _TYPES: ClassVar[tuple[str, ...]]  # Its `model_type`s.
    _SETTINGS: ClassVar[type]  # A dataclass of `setting`s.
    _RENAMES: ClassVar[Mapping[str, str]] = {}  # From other names of its tensors to the table's.
    _SIDE_FILES: ClassVar[tuple[str, ...]] = ()  # For `Config.files`.

    @classmethod
    def init(cls, key: jax.Array, **settings: Any) -> Self:
        raise NotImplementedError

    @property
    def settings(self) -> dict[str, Any]:
        raise NotImplementedError

    def _table(self) -> Entry:
        raise NotImplementedError

    def _owned(self) -> tuple[str, ...]:
        """How the names start of the tensors that must all have a place in this model."""
        raise NotImplementedError

    @classmethod
    def _read(cls, config: Config, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """The settings. The `tensors` show which optional parts there are; they may be empty."""
        raise NotImplementedError

    @classmethod
    def _completed(cls, tensors: dict[str, Any]) -> dict[str, Any]:
        """With any tensors that a checkpoint may leave out, because they are tied to others."""
        return tensors

    def _in_stored_form(self, tensors: dict[str, Any], stored: Set[str]) -> dict[str, Any]:
        """The inverse of `_completed`, for a checkpoint whose tensors have the `stored` names."""
        return tensors

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike,
        *,
        revision: str | None = None,
        int8: bool = False,
        **settings: Any,
    ) -> Self:
        """Loads a model from the Hugging Face hub, or from a folder as transformers saves it.

        Args:
          revision: A branch, tag or commit of the hub model. The main branch unless given.
          int8: Whether the backbone's blocks multiply in 8 bits, as `ops.linear` can. On a CPU that
            is faster, and changes the results a little. The weights stay f32.
          settings: Take the place of the configuration's, as a rate of dropout may.
        """
        settings["int8"] = options.flag(f"{cls.__name__}.from_pretrained", "int8", int8)
        checkpoint = Checkpoint(name, revision, cls._SIDE_FILES)
        cls._blank(checkpoint.config, {}, settings)  # A refusal comes before any long download.
        return cls._load(checkpoint.config, checkpoint.read_tensors(), "", settings)

    @classmethod
    def from_state_dict(
        cls, state_dict: Mapping[str, Any], config: Any, *, prefix: str = "", **settings: Any
    ) -> Self:
        """Makes the model from tensors that are named as in transformers.

        Args:
          state_dict: PyTorch tensors or arrays.
          config: A transformers configuration, or the contents of its `config.json`.
          prefix: What the names start with, for a backbone inside a larger model.
          settings: As in `from_pretrained`, and `int8`.
        """
        source = f"the model under {prefix!r}" if prefix else "this model"
        return cls._load(Config(config, source), state_dict, prefix, settings)

    def state_dict(self, prefix: str = "") -> dict[str, np.ndarray]:
        """The weights and fixed tables, named and laid out as in transformers' files."""
        views = _tensors.tensors_of(self, self._table(), prefix)
        return {name: np.array(view, order="C") for name, view in views.items()}

    def save_pretrained(
        self, folder: str | os.PathLike, *, base: str | os.PathLike, revision: str | None = None
    ) -> None:
        """Writes a folder that `from_pretrained` and transformers load.

        Args:
          base: The hub model or folder that this one was loaded from. It gives the configuration,
            and the tensors that jaxops has no use for.
          revision: That of `base`, as in `from_pretrained`.
        """
        checkpoint = Checkpoint(base, revision, self._SIDE_FILES)
        stored = checkpoint.read_tensors()
        known = self._completed(_tensors.under("", stored, self._RENAMES))
        theirs = without(self._blank(checkpoint.config, known, {}).settings, *_RUN_SETTINGS)
        ours = _tensors.tensors_of(self, self._table(), like=known)
        settings = without(self.settings, *_RUN_SETTINGS)
        differing = [x for x, own in settings.items() if own != theirs.get(x)]
        differing += [x for x, own in ours.items() if x not in known or own.shape != known[x].shape]
        if differing:
            raise ValueError(
                f"The model has other layers or sizes than {checkpoint.name}: see {differing[0]}. "
                "Use `jaxops.save` for a model that you have changed."
            )
        names = {_tensors.renamed(name, self._RENAMES): name for name in stored}
        ours = self._in_stored_form(ours, names.keys())
        changed = {names.get(x, x): tensor.astype(np.float32) for x, tensor in ours.items()}
        checkpoint.write_copy(Path(folder).expanduser(), stored | changed)

    @classmethod
    def _blank(cls, config: Config, tensors: Mapping[str, Any], changes: dict[str, Any]) -> Self:
        config.require_type(cls._TITLE, cls._TYPES)
        settings = cls._read(config, tensors)
        for name, change in changes.items():
            is_part = isinstance(settings.get(name), dict) and isinstance(change, dict)
            settings[name] = settings[name] | change if is_part else change
        return _tensors.blank_for(config.source, cls.init, **settings)

    @classmethod
    def _load(
        cls, config: Config, tensors: Mapping[str, Any], prefix: str, changes: dict[str, Any]
    ) -> Self:
        known = cls._completed(_tensors.under(prefix, tensors, cls._RENAMES))
        shapes = cls._blank(config, known, changes)
        return _tensors.load(shapes, shapes._table(), known, config.source, shapes._owned())

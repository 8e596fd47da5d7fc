"""What a tracker with a detector knows of the objects that it has added."""

from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any, Self

from jaxops._core import options
from jaxops.models.sam2._checks import LAST_FRAME

EVERY, PATIENCE, LIMIT = 10, 60, 16  # The defaults of the options.
_MOST_OBJECTS = 255


@dataclass(frozen=True)
class Roster:
    """The first three fields are options of `Sam2.tracker`. Times count the frames stepped through.

    Attributes:
      labels: What the detector called each object.
      seen: When each object last showed.
      counts: How many objects of each label there have been.
      waiting: Since when the detector has seen something of a label that no object accounts for.
    """

    every: int
    patience: int
    limit: int
    time: int = 0
    labels: dict[str, str] = field(default_factory=dict)
    seen: dict[str, int] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    waiting: dict[str, int] = field(default_factory=dict)

    @classmethod
    def checked(cls, every: Any, patience: Any, limit: Any, time: Any = 0, **tables: Any) -> Self:
        name = "Sam2.tracker"
        labels = {str(key): str(x) for key, x in dict(tables.pop("labels", {})).items()}
        numbers = {
            title: {str(key): options.integer(name, title, x, 0) for key, x in dict(table).items()}
            for title, table in tables.items()
        }
        if numbers.get("seen", {}).keys() != labels.keys():
            raise ValueError("its objects' labels and times do not agree")
        return cls(
            options.integer(name, "every", every, 1, LAST_FRAME),
            options.integer(name, "patience", patience, 1, LAST_FRAME),
            options.integer(name, "limit", limit, 1, _MOST_OBJECTS),
            options.integer(name, "time", time, 0),
            labels,
            **numbers,
        )

    def hidden(self) -> list[str]:
        """The objects that do not show now, with the longest gone first."""
        return sorted((x for x in self.seen if self.seen[x] < self.time), key=self.seen.__getitem__)

    def added(self, label: str, taken: Container[str]) -> tuple[str, Self]:
        """A name that no object has had, and the roster with it."""
        count = self.counts.get(label, 0) + 1
        while (name := f"{label}-{count}") in taken:
            count += 1
        tables: dict[str, Any] = {"labels": self.labels | {name: label}}
        tables |= {"seen": self.seen | {name: self.time}, "counts": self.counts | {label: count}}
        return name, replace(self, **tables)

    def without(self, name: str) -> Self:
        labels = {key: x for key, x in self.labels.items() if key != name}
        return replace(self, labels=labels, seen={key: self.seen[key] for key in labels})

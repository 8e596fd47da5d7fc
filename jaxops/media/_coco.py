"""Writes boxes, or masks with run-length encoding, as COCO JSON, without holding them."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxops._core.extras import require
from jaxops._core.formats import VERSION_KEY

FORMAT_VERSION = 1


class CocoWriter:
    """Each name is a category. They are numbered from 1, with those given here first."""

    def __init__(self, path: Path, names: Iterable[str]) -> None:
        self._rle, self._names = require("pycocotools.mask", "video"), list(names)
        self._numbers = {name: i for i, name in reversed(list(enumerate(self._names, 1)))}
        self._file, self._images, self._count = path.open("w", encoding="ascii"), list[str](), 0
        head = json.dumps({"info": {VERSION_KEY: FORMAT_VERSION}})
        self._file.write(head[:-1] + ',\n"annotations": [')

    def _add_image(
        self, index: int, file_name: str, size: Sequence[int], names: Iterable[str]
    ) -> None:
        image = {"id": index, "file_name": file_name, "height": size[0], "width": size[1]}
        self._images.append(json.dumps(image))
        for name in names:
            if name not in self._numbers:
                self._names.append(name)
                self._numbers[name] = len(self._names)

    def _annotate(self, index: int, name: str, score: float, **shape: Any) -> None:
        self._count += 1
        numbers = {"id": self._count, "image_id": index, "category_id": self._numbers[name]}
        annotation = numbers | shape | {"iscrowd": 0, "score": round(float(score), 4)}
        self._file.write(f"{',' * (self._count > 1)}\n{json.dumps(annotation)}")

    def add(
        self,
        index: int,
        file_name: str,
        masks: np.ndarray,
        scores: Iterable[float],
        names: Sequence[str],
    ) -> None:
        """An image, and those of its masks that are not empty."""
        self._add_image(index, file_name, size := masks.shape[1:], names)
        for mask, score, name in zip(masks, scores, names, strict=True):
            if mask.any():
                runs = self._rle.encode(np.asfortranarray(mask, np.uint8))
                encoded = {"size": size, "counts": runs["counts"].decode()}
                area, box = int(self._rle.area(runs)), self._rle.toBbox(runs).tolist()
                self._annotate(index, name, score, segmentation=encoded, area=area, bbox=box)

    def add_boxes(
        self,
        index: int,
        file_name: str,
        size: Sequence[int],
        boxes: np.ndarray,
        scores: Iterable[float],
        names: Sequence[str],
    ) -> None:
        """An image, and its boxes, which are given by their corners."""
        self._add_image(index, file_name, size, names)
        for (x0, y0, x1, y1), score, name in zip(boxes.tolist(), scores, names, strict=True):
            box = [round(x, 2) for x in (x0, y0, x1 - x0, y1 - y0)]
            self._annotate(index, name, score, area=round(box[2] * box[3], 2), bbox=box)

    def close(self) -> None:
        categories = [{"id": i, "name": name} for i, name in enumerate(self._names, 1)]
        with self._file:
            self._file.write('],\n"images": [\n' + ",\n".join(self._images))
            self._file.write(f'],\n"categories": {json.dumps(categories)}}}\n')

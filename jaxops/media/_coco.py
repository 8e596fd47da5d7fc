"""Writes masks as COCO JSON with run-length encoding, without holding them."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxops._core.extras import require
from jaxops._core.formats import VERSION_KEY

FORMAT_VERSION = 1


class CocoWriter:
    """Each frame is an image, and each object a category, numbered from 1."""

    def __init__(self, path: Path, names: Sequence[str]) -> None:
        self._rle = require("pycocotools.mask", "video")
        self._file, self._images, self._count = path.open("w", encoding="ascii"), list[str](), 0
        head = {
            "info": {VERSION_KEY: FORMAT_VERSION},
            "categories": [{"id": i, "name": name} for i, name in enumerate(names, 1)],
        }
        self._file.write(json.dumps(head)[:-1] + ',\n"annotations": [')

    def add(self, index: int, file_name: str, masks: np.ndarray, scores: Sequence[float]) -> None:
        _, height, width = masks.shape
        image = {"id": index, "file_name": file_name, "height": height, "width": width}
        self._images.append(json.dumps(image))
        for category, (mask, score) in enumerate(zip(masks, scores, strict=True), 1):
            if not mask.any():
                continue
            runs = self._rle.encode(np.asfortranarray(mask, np.uint8))
            self._count += 1
            annotation = {
                "id": self._count,
                "image_id": index,
                "category_id": category,
                "segmentation": {"size": [height, width], "counts": runs["counts"].decode()},
                "area": int(self._rle.area(runs)),
                "bbox": self._rle.toBbox(runs).tolist(),
                "iscrowd": 0,
                "score": score,
            }
            self._file.write(f"{',' * (self._count > 1)}\n{json.dumps(annotation)}")

    def close(self) -> None:
        with self._file:
            self._file.write('],\n"images": [\n' + ",\n".join(self._images) + "]}\n")

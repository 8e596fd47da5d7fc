"""The size of the pixels, from the files of a checkpoint's processor."""

import json
from typing import Any

from jaxops.checkpoint._settings import Config

# Each file, and where it keeps the size.
FILES = {"preprocessor_config.json": "size", "processor_config.json": "image_processor.size"}


def read_size(config: Config, *sides: str) -> dict[str, Any]:
    """The setting `size`, if a file gives all of those sides."""
    for file, path in FILES.items():
        source = f"The {file} of {config.source}"
        try:
            processor = Config(dict(json.loads(config.files.get(file, "{}"))), source)
        except (TypeError, ValueError):
            raise ValueError(f"{source} is not a JSON object.") from None
        if all(processor.find(f"{path}.{side}") for side in sides):
            return {"size": tuple(processor.get(f"{path}.{side}", 1) for side in sides)}
    return {}

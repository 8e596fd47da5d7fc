"""Blocks: frozen dataclass pytrees whose arrays are leaves and whose options are static.

Those here so far serve the models, and are not public.
"""

__all__: list[str] = []

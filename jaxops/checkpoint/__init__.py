"""The one way from a configuration and named tensors to a model, and back. Not public."""

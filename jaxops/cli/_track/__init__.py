"""`jaxops track`."""

"""SAM 2.1. Its public names are in `jaxops.models`."""

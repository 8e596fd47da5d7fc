"""Runs the NEON kernels under qemu, for a JAX that runs on x86-64."""

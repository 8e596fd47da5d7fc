"""Runs the GPU kernels on the CPU: see docs/gpu.md. `python -m tests.emulator` is the way in."""

"""SAM 2.1. The pure network is at the bottom, and pictures, files and the tracker are above it."""

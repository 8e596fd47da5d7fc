"""The one mechanism behind every op: see docs/architecture.md."""

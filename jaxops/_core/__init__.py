"""How an op's record becomes a JAX function. docs/architecture.md follows a call through it."""

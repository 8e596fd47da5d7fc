"""How a call is shared out among devices."""

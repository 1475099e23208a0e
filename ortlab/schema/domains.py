"""Operator domain names."""

# Separates a domain's name from the serial number of a session-private copy.
PRIVATE_SEPARATOR = "@"


def canonicalize_domain(domain: str) -> str:
    """Strip a session-private suffix from `domain`, and map "ai.onnx" to ""."""
    domain = domain.partition(PRIVATE_SEPARATOR)[0]
    return "" if domain == "ai.onnx" else domain

"""Types, dimensions and signatures: plain data that the other layers read."""

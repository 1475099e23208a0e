"""Length-prefixed framing, for the messages on a pipe and for the parts of a message."""

import struct

LENGTH_PREFIX = struct.Struct("<I")


def encode_frames(*parts: bytes) -> bytes:
    return b"".join(chunk for part in parts for chunk in (LENGTH_PREFIX.pack(len(part)), part))

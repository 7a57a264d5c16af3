import base64
import struct
import zlib

from geode_sandbox.core.messages import Image


def png(width, height, padding=0):
    """Black, and `padding` bytes longer than it need be."""
    header = b"IHDR" + struct.pack("!IIBBBBB", width, height, 8, 0, 0, 0, 0)
    pixels = b"IDAT" + zlib.compress(bytes((width + 1) * height))
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack("!I", len(chunk) - 4) + chunk + struct.pack("!I", zlib.crc32(chunk))
        for chunk in (header, b"paDd" + bytes(padding), pixels, b"IEND")
    )


def image(*size):
    return Image(media_type="image/png", data=base64.b64encode(png(*size)).decode())

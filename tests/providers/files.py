"""The files in a request, and two small ones that every provider accepts."""

import base64
import binascii

from tests.providers.model import File, Refusal

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
PDF = b"""%PDF-1.4
1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj
2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj
3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 9 9]>>endobj
trailer<</Root 1 0 R>>
%%EOF
"""
IMAGES = ("image/jpeg", "image/png", "image/gif", "image/webp")

_FIRST_BYTES = {
    "image/png": PNG[:8],
    "image/jpeg": b"\xff\xd8\xff",
    "image/gif": b"GIF8",
    "image/webp": b"RIFF",
    "application/pdf": b"%PDF-",
}


def decode_base64(text):
    """Takes both alphabets, since Google's client sends the one for URLs."""
    return base64.urlsafe_b64decode(text + "=" * (-len(text) % 4))


def read_file(media_type, encoded, supported, unsupported, corrupt):
    """`supported` holds the starts of media types. The last two are the provider's messages."""
    if not media_type.startswith(supported):
        raise Refusal("unsupported_file", unsupported.format(media_type))
    try:
        data = decode_base64(encoded)
    except binascii.Error:
        data = b""
    if not data or not data.startswith(_FIRST_BYTES.get(media_type, b"")):
        raise Refusal("corrupt_file", corrupt)
    return File(media_type, data)

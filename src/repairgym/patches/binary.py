"""Git's encodings of file contents: object ids, base-85 blocks and deltas."""

import base64
import hashlib
import string
import zlib
from collections.abc import Sequence

# A line's first letter gives the number of bytes that it holds.
_LENGTH_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_BYTES_A_LINE = len(_LENGTH_LETTERS)


def object_id(data: bytes, algorithm: str = "sha1") -> str:
    return hashlib.new(algorithm, b"blob %d\0" % len(data) + data, usedforsecurity=False).hexdigest()


def has_id(data: bytes, abbreviated_id: str) -> bool:
    algorithm = "sha256" if len(abbreviated_id) > 40 else "sha1"
    return bool(abbreviated_id) and object_id(data, algorithm).startswith(abbreviated_id)


def encode_block(data: bytes) -> str:
    packed = zlib.compress(data)
    chunks = (packed[start : start + _BYTES_A_LINE] for start in range(0, len(packed), _BYTES_A_LINE))
    return "".join(
        f"{_LENGTH_LETTERS[len(chunk) - 1]}{base64.b85encode(chunk, pad=True).decode()}\n" for chunk in chunks
    )


def decode_block(lines: Sequence[str], size: int) -> bytes:
    """Never inflates past `size`. Raises ValueError on damage."""
    packed = b"".join(base64.b85decode(line[1:])[: _LENGTH_LETTERS.index(line[0]) + 1] for line in lines)
    inflater = zlib.decompressobj()
    try:
        data = inflater.decompress(packed, size + 1)
    except zlib.error as error:
        raise ValueError(str(error)) from error
    if len(data) != size or not inflater.eof:
        raise ValueError(f"it does not hold the {size} bytes that it states")
    return data


def delta_result_size(delta: bytes) -> int:
    return _read_size(delta, _read_size(delta, 0)[1])[0]


def apply_delta(delta: bytes, base: bytes) -> bytes:
    """Never grows far past `delta_result_size`. Raises ValueError on damage."""
    base_size, at = _read_size(delta, 0)
    size, at = _read_size(delta, at)
    if base_size != len(base):
        raise ValueError(f"it is for a file of {base_size} bytes, not {len(base)}")
    result = bytearray()
    while at < len(delta) and len(result) <= size:
        command = delta[at]
        at += 1
        if command & 0x80:
            # The low seven bits say which bytes of a 4-byte offset and a 3-byte length follow.
            fields = 0
            for bit in range(7):
                if command >> bit & 1:
                    fields |= int.from_bytes(delta[at : at + 1]) << 8 * bit
                    at += 1
            offset, length = fields & 0xFFFFFFFF, fields >> 32 or 0x10000
            if offset + length > len(base):
                raise ValueError("it copies from beyond the file's end")
            result += base[offset : offset + length]
        elif command:
            result += delta[at : at + command]
            at += command
        else:
            raise ValueError("it holds an unknown instruction")
    if at != len(delta) or len(result) != size:
        raise ValueError(f"it does not give the {size} bytes that it states")
    return bytes(result)


def _read_size(delta: bytes, start: int) -> tuple[int, int]:
    size = 0
    for index, byte in enumerate(delta[start : start + 10]):
        size |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return size, start + index + 1
    raise ValueError("its header is cut short")

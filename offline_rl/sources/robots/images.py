"""Recognises, decodes and resizes camera frames."""

import io
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image, UnidentifiedImageError

from offline_rl.episodes.spaces import Array
from offline_rl.sources.robots.recording import Frames, UnreadableKey

_CHANNEL_COUNTS = (1, 3, 4)
_MIN_SIDE = 8
_MIN_SIDE_WITHOUT_CHANNELS = 32
_FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP")
"""Pillow would hand some of its other formats to outside programs."""
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def is_image_shape(shape: tuple[int, ...]) -> bool:
    if len(shape) == 2:
        return min(shape) >= _MIN_SIDE_WITHOUT_CHANNELS
    if len(shape) != 3:
        return False
    *sides, channels = shape[::-1] if has_channels_first(shape) else shape
    return channels in _CHANNEL_COUNTS and min(sides) >= _MIN_SIDE


def has_channels_first(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] in _CHANNEL_COUNTS and shape[2] not in _CHANNEL_COUNTS


def decode_image(content: bytes, channels: int | None = None) -> Array:
    """Returns [height, width, channels]. Images of more than 8 bits, such as depth maps, keep their type."""
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            if image.mode.startswith(("I", "F")):
                return np.asarray(image)[..., None]
            mode = _MODES.get(channels or 0, image.mode if image.mode in _MODES.values() else "RGB")
            return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = "" if isinstance(error, UnidentifiedImageError) else f" ({error})"
        raise UnreadableKey(f"has a frame that is damaged, or is no image{cause}") from None


def encoded_frames(contents: Sequence[bytes], channels: int | None = None) -> Frames:
    def read(rows: range) -> Iterator[Array]:
        return (decode_image(contents[row], channels) for row in rows)

    return Frames(len(contents), read)


def holds_bytes(frame: Array) -> bool:
    return bool(((frame >= 0) & (frame <= 255) & (frame == np.round(frame))).all())


def resized_shape(shape: tuple[int, ...], size: tuple[int, int]) -> tuple[int, ...]:
    return (shape[0], *size) if has_channels_first(shape) else (*size, *shape[2:])


def resize(frame: Array, size: tuple[int, int]) -> Array:
    """Colours are averaged. Other types take the nearest pixel, since a blend of two depths or labels is neither."""
    if resized_shape(frame.shape, size) == frame.shape:
        return frame
    if has_channels_first(frame.shape):
        return _resize_channels_last(frame.transpose(1, 2, 0), size).transpose(2, 0, 1)
    return _resize_channels_last(frame, size)


def _resize_channels_last(frame: Array, size: tuple[int, int]) -> Array:
    if frame.dtype != np.uint8:
        rows, columns = (
            ((np.arange(new) + 0.5) * old / new).astype(int) for new, old in zip(size, frame.shape, strict=False)
        )
        return np.asarray(frame[np.ix_(rows, columns)])
    if frame.ndim == 3 and frame.shape[2] != 3:
        # Pillow would take a last channel for transparency, and weigh the others by it.
        return np.stack([_resize_channels_last(channel, size) for channel in frame.transpose(2, 0, 1)], axis=2)
    return np.asarray(Image.fromarray(frame).resize(size[::-1], Image.Resampling.BILINEAR, reducing_gap=2))

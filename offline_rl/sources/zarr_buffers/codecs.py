"""The zarr codecs that may run. An array names its own, and some of those that are installed would unpickle."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from offline_rl.extras import require_extra

_GENERAL = (
    "blosc zstd lz4 gzip zlib bz2 lzma shuffle delta quantize fixedscaleoffset bitround packbits astype "
    "crc32 crc32c adler32 fletcher32 jenkins_lookup3 bytes transpose sharding_indexed vlen-utf8 vlen-bytes"
)
_IMAGE_DECODERS = {f"imagecodecs_{name}": f"{name}_decode" for name in ("jpegxl", "jpeg2k", "jpeg", "png", "webp")}


def codec_names(metadata: Mapping[str, Any]) -> Iterator[str]:
    """The codecs in an array's metadata, of version 2 or 3, with those inside shards."""
    for field in ("compressor", "filters", "codecs", "index_codecs"):
        codecs = metadata.get(field) or []
        for codec in codecs if isinstance(codecs, list) else [codecs]:
            if not isinstance(codec, Mapping):
                yield str(codec)
                continue
            configuration = codec.get("configuration")
            for part in (codec, configuration if isinstance(configuration, Mapping) else {}):
                yield from (str(part[label]).removeprefix("numcodecs.") for label in ("id", "name") if label in part)
            if isinstance(configuration, Mapping):
                yield from codec_names(configuration)


def is_safe(codec: str) -> bool:
    return codec in _GENERAL.split() or is_image_codec(codec)


def is_image_codec(codec: str) -> bool:
    return codec in _IMAGE_DECODERS


@cache
def register_image_codecs() -> None:
    """UMI and Diffusion Policy compress images with these. Their encoders' options are not needed to decode."""
    from numcodecs.abc import Codec
    from numcodecs.registry import codec_registry, register_codec

    class ImageDecoder(Codec):  # type: ignore[misc]
        codec_id: str

        def __init__(self, **encoder_options: Any) -> None:
            pass

        def encode(self, buf: Any) -> Any:
            raise TypeError(f"{self.codec_id} is registered for reading only.")

        def decode(self, buf: Any, out: Any = None) -> Any:
            imagecodecs = require_extra("imagecodecs", "zarr", f"Decoding {self.codec_id}")
            return getattr(imagecodecs, _IMAGE_DECODERS[self.codec_id])(bytes(buf))

    for codec_id in _IMAGE_DECODERS.keys() - codec_registry.keys():
        register_codec(type("ImageDecoder", (ImageDecoder,), {"codec_id": codec_id}))

"""Decodes a video's frames by their timestamps."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from offline_rl.episodes.spaces import Array
from offline_rl.extras import require_extra
from offline_rl.sources.robots.recording import UnreadableKey

# A playlist can be named like a video, and FFmpeg would open the files and addresses that it lists.
_OPEN_OPTIONS = {"format_whitelist": "mov,mp4,matroska,webm,avi", "protocol_whitelist": "none"}
_SAME_TIME = 1e-3


def require_av() -> Any:
    return require_extra("av", "video", "Decoding video")


def frames_at(path: Path, name: str, times: Array, tolerance: float) -> Iterator[Array]:
    """Yields the frame nearest to each of the rising `times`, as RGB. It must be within `tolerance` seconds."""
    av = require_av()
    try:
        with path.open("rb") as file, av.open(file, options=_OPEN_OPTIONS) as container:
            if not container.streams.video:
                raise UnreadableKey(f"has no pictures in {name}")
            frames = _timed_frames(container, float(times[0]) - tolerance)
            reformatter = av.video.reformatter.VideoReformatter()
            current, following = next(frames, None), None
            for time in times.tolist():
                while current is not None and current[0] < time - _SAME_TIME:
                    following = following or next(frames, None)
                    if following is None or abs(following[0] - time) > abs(current[0] - time):
                        break
                    current, following = following, None
                if current is None or abs(current[0] - time) > tolerance:
                    raise UnreadableKey(f"has no frame at {time:.3f} s of {name}, which is cut off or has dropped some")
                yield reformatter.reformat(current[1], format="rgb24").to_ndarray()
    except av.FFmpegError as error:
        raise UnreadableKey(f"cannot be decoded from {name}, which is cut off or damaged ({error.strerror})") from None


def _timed_frames(container: Any, start: float) -> Iterator[tuple[float, Any]]:
    """Decodes from the last key frame before `start`. Times count from the video's first frame."""
    stream = container.streams.video[0]
    stream.thread_type = "AUTO"
    origin = stream.start_time or 0
    target = start
    while target > 0:
        container.seek(origin + int(target / stream.time_base), stream=stream)
        first = next(container.decode(stream), None)
        # Seeking goes by decoding order, so where frames are reordered it can land after the time that was asked for.
        if first is not None and first.pts is not None and (first.pts - origin) * stream.time_base <= start:
            break
        target -= max(1.0, start - target)
    if start > 0:
        container.seek(origin + int(max(target, 0) / stream.time_base), stream=stream)
    for frame in container.decode(stream):
        if frame.pts is not None:
            yield float((frame.pts - origin) * stream.time_base), frame

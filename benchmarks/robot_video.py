"""Frames per second for importing LeRobot video and for feeding a learner, and memory for ten times the video.

python benchmarks/robot_video.py [--episodes 3] [--codec libsvtav1]
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from command import COMMAND

HEIGHT, WIDTH, FPS, EPISODE_FRAMES = 240, 320, 30, 200
CAMERA = "observation.images.top"
SHRUNK = "96,128"
BATCH = 256
MAX_MEMORY_GROWTH = 1.1


def write_video(path, frames, codec):
    """A textured scene that pans, encoded with LeRobot's settings."""
    coarse = np.random.default_rng(0).integers(0, 255, (HEIGHT // 8, WIDTH // 8, 3), np.uint8)
    scene = av.VideoFrame.from_ndarray(coarse, format="rgb24").reformat(WIDTH, HEIGHT).to_ndarray()
    with av.open(str(path), "w") as container:
        options = {"g": "2", "crf": "30", "preset": "12" if codec == "libsvtav1" else "fast"}
        stream = container.add_stream(codec, FPS, width=WIDTH, height=HEIGHT, options=options)
        for number in range(frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(scene, number, axis=1), format="rgb24")))
        container.mux(stream.encode())


def write_dataset(folder, video, files, episodes_per_file):
    """Version 3, with `files` copies of one video that holds several episodes."""
    episodes = np.arange(files * episodes_per_file)
    rows = np.arange(len(episodes) * EPISODE_FRAMES)
    steps = rows % EPISODE_FRAMES
    data = {"episode_index": rows // EPISODE_FRAMES, "frame_index": steps, "timestamp": steps / FPS}
    listed = {
        "episode_index": episodes,
        "length": np.full(len(episodes), EPISODE_FRAMES),
        f"videos/{CAMERA}/chunk_index": episodes * 0,
        f"videos/{CAMERA}/file_index": episodes // episodes_per_file,
        f"videos/{CAMERA}/from_timestamp": episodes % episodes_per_file * EPISODE_FRAMES / FPS,
    }
    for name, columns in (("data", data | {"action": np.sin(rows)}), ("meta/episodes", listed)):
        (folder / name / "chunk-000").mkdir(parents=True)
        pq.write_table(pa.table(columns), folder / name / "chunk-000/file-000.parquet")
    for file in range(files):
        shutil.copy(video, folder / f"video-{file}.mp4")
    info = {
        "codebase_version": "v3.0",
        "fps": FPS,
        "features": {CAMERA: {"dtype": "video"}},
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "video-{file_index}.mp4",
    }
    (folder / "meta/info.json").write_text(json.dumps(info))
    return len(rows)


def run_import(source, name, *options):
    """Returns the seconds on the clock and on the CPU, and the peak memory in MB."""
    started = time.perf_counter()
    command = [COMMAND, "datasets", "import", source, f"--name={name}", *options]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    errors = process.stderr.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(errors.decode())
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def feed(name):
    import offline_rl as orl

    decoded_bytes = orl.open_dataset(name).decoded_bytes
    for title, budget, epochs in (("from memory", 4 * decoded_bytes, 10), ("streamed", decoded_bytes // 3, 2)):
        data = orl.OfflineData(name, engine="local", memory=budget)
        next(data.batches(BATCH))
        started, cpu_started = time.perf_counter(), time.process_time()
        frames = sum(len(batch["obs"]) for batch in data.batches(BATCH, epochs=epochs))
        wall, cpu = time.perf_counter() - started, time.process_time() - cpu_started
        print(f"feeding {SHRUNK} {title}: {frames / wall:,.0f} frames/s, {frames / cpu:,.0f} per CPU second")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--episodes", type=int, default=3, help="in the smaller dataset")
    parser.add_argument("--codec", default="libsvtav1", choices=["libsvtav1", "libx264"])
    arguments = parser.parse_args()
    missed = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ |= {"OFFLINE_RL_HOME": str(folder / "home"), "SVT_LOG": "1"}
        # In a process of its own, since a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(
                write_video, folder / "video.mp4", arguments.episodes * EPISODE_FRAMES, arguments.codec
            ).result()
        counts = {
            files: write_dataset(folder / str(files), folder / "video.mp4", files, arguments.episodes)
            for files in (1, 10)
        }
        for title, options in (("full", []), ("shrunk", [f"--image-size={SHRUNK}"])):
            peaks = []
            for files, frames in counts.items():
                wall, cpu, peak = run_import(folder / str(files), title, *options)
                print(
                    f"importing {frames:,} frames, {title}: {wall:.1f} s ({cpu:.1f} on the CPU), "
                    f"{frames / wall:,.0f} frames/s, {peak:,.0f} MB",
                    flush=True,
                )
                peaks.append(peak)
            if peaks[1] > MAX_MEMORY_GROWTH * peaks[0]:
                missed.append(f"{title}: no more memory for ten times the video")
        feed("shrunk")
    sys.exit("MISSED " + "; ".join(missed) if missed else 0)


if __name__ == "__main__":
    main()

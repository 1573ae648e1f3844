"""Rows per second from a loader alone. Each measurement is a process of its own, and prints one number.

python benchmarks/feeding.py memory|streamed|rays_own PATH
"""

import sys
import time
from itertools import islice

import offline_rl as orl
from offline_rl.distributed.ray_session import ensure_ray, ray_session

BATCH = 256


def rows_per_second(batches):
    started = time.perf_counter()
    return sum(len(batch["obs"]) for batch in batches) / (time.perf_counter() - started)


def memory(path):
    data = orl.OfflineData(path, connectors={"learner": ["n_step"], "env_to_module": [], "module_to_env": []})
    data.loader.preload()
    return rows_per_second(islice(data.batches(BATCH), 20_000))


def streamed(path):
    """A budget of a third of the data, so that each row is read, served once and dropped."""
    with ray_session():
        budget = orl.open_dataset(path).decoded_bytes // 3
        pieces = {"learner": ["n_step"], "env_to_module": [], "module_to_env": []}
        data = orl.OfflineData(path, connectors=pieces, engine="ray", memory=budget)
        assert not data.loader.resident
        next(data.batches(BATCH))
        return rows_per_second(data.batches(BATCH, epochs=1))


def rays_own(path):
    import ray.data

    with ray_session():
        ensure_ray()
        ray.data.DataContext.get_current().enable_progress_bars = False
        rows = ray.data.read_parquet(path)
        rows.take(1)
        return rows_per_second(rows.iter_torch_batches(batch_size=BATCH, local_shuffle_buffer_size=10_000))


if __name__ == "__main__":
    print({"memory": memory, "streamed": streamed, "rays_own": rays_own}[sys.argv[1]](sys.argv[2]))

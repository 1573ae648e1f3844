"""Ray's private names. Ray is imported inside each function, since that takes a second."""

import subprocess
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any


@contextmanager
def isolated_node() -> Iterator[None]:
    """A node that starts in this block binds to loopback, has no API server, and is in a process session of its own."""
    from ray._private import node, ray_constants, services

    replacements = (
        (ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage statistics off, the API server contacts cloud metadata addresses, and no
        # option leaves that server out.
        (node.Node, "start_api_server", lambda *args, **kwargs: None),
        # A signal to this process's group must leave Ray standing until the checkpoint is saved.
        (services, "ConsolePopen", partial(subprocess.Popen, start_new_session=True)),
    )
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        yield


def resolve_host(host: str) -> str:
    """The address to which Ray itself would connect. For `localhost`, that is this node's."""
    from ray._private.services import resolve_ip_for_localhost

    return str(resolve_ip_for_localhost(host))


def torch_trainer_without(callback_names: Collection[str]) -> Any:
    """A subclass of `TorchTrainer` that leaves out the default callbacks with these class names."""
    from ray.train.torch import TorchTrainer

    class Trainer(TorchTrainer):
        def _create_default_callbacks(self) -> Any:
            defaults = super()._create_default_callbacks()  # type: ignore[misc]
            return [callback for callback in defaults if type(callback).__name__ not in callback_names]

    return Trainer


def torch_config_with(prepare_worker: Callable[[], None]) -> Any:
    """A `TorchConfig` that calls the function on every worker before the process group is made."""
    from ray.train.torch.config import TorchConfig, _TorchBackend

    class Backend(_TorchBackend):
        def on_start(self, worker_group: Any, backend_config: Any) -> None:
            worker_group.execute(prepare_worker)
            super().on_start(worker_group, backend_config)

    class Config(TorchConfig):
        @property
        def backend_cls(self) -> type[Backend]:
            return Backend

    return Config()

"""If a library's new release drops a private name that we use, one of these says which."""

import ast
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch

import offline_rl
from offline_rl.private_apis import minari_private, ray_private, torch_private

PRIVATE_NAMES = [
    "ray._private.node:Node.start_api_server",
    "ray._private.ray_constants:ENABLE_RAY_CLUSTER",
    "ray._private.services:ConsolePopen",
    "ray._private.services:resolve_ip_for_localhost",
    "ray.train.torch:TorchTrainer._create_default_callbacks",
    "ray.train.torch.config:_TorchBackend.on_start",
    "minari.dataset._storages:get_minari_storage",
    "torch:_foreach_add_",
    "torch:_foreach_copy_",
    "torch:_foreach_lerp_",
    "torch:_foreach_mul_",
    "torch:_fused_adam_",
    "torch:Tensor._version",
    "torch._C:_get_mkldnn_enabled",
    "torch._C:_is_alias_of",
    "torch._C:_set_cudnn_enabled",
    "torch._C:_set_mkldnn_enabled",
    "torch._inductor:compile",
    "torch._inductor:list_options",
    "torch.fx.experimental.proxy_tensor:make_fx",
]
if torch.backends.mkldnn.is_available():
    PRIVATE_NAMES += ["torch:ops.mkldnn._is_mkldnn_bf16_supported", "torch:ops.mkldnn._linear_pointwise"]


@pytest.mark.parametrize("name", PRIVATE_NAMES)
def test_the_private_name_still_exists(name):
    try:
        resolve_name(name)
    except (ImportError, AttributeError) as error:
        pytest.fail(f"{name} is gone: adapt offline_rl/private_apis before raising the version's bound. {error}")


def test_ray_train_still_has_the_callbacks_that_are_left_out():
    from ray.train import ScalingConfig

    from offline_rl.distributed.worker_group import _UNUSED_CALLBACKS

    def callback_names(left_out):
        trainer = ray_private.torch_trainer_without(left_out)(lambda: None, scaling_config=ScalingConfig(num_workers=1))
        return {type(callback).__name__ for callback in trainer._create_default_callbacks()}

    assert callback_names(()) - callback_names(_UNUSED_CALLBACKS) == set(_UNUSED_CALLBACKS)


def test_an_isolated_node_has_no_api_server_and_ray_is_restored_afterwards():
    from ray._private.node import Node

    original = Node.start_api_server
    with ray_private.isolated_node():
        assert Node.start_api_server is not original
    assert Node.start_api_server is original


def test_minaris_storage_classes_read_episodes():
    assert callable(minari_private.storage_class("hdf5").get_episodes)


def test_a_modules_plain_attributes_leave_out_its_tensors():
    attributes = torch_private.plain_attributes(torch.nn.BatchNorm1d(2))
    containers = [value for value in attributes.values() if isinstance(value, dict)]
    assert attributes["num_features"] == 2
    assert not any(isinstance(value, torch.Tensor) for container in containers for value in container.values())


def test_no_other_module_uses_a_private_name_of_these_libraries():
    def dotted_names(node):
        if isinstance(node, ast.Import):
            return [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            return [f"{node.module}.{alias.name}" for alias in node.names]
        return [ast.unparse(node)] if isinstance(node, ast.Attribute) else []

    def is_private(dotted_name):
        library, *parts = dotted_name.split(".")
        if library not in ("ray", "torch", "minari") or not all(part.isidentifier() for part in parts):
            return False
        return any(part.startswith("_") and not part.startswith("__") for part in parts)

    users = {
        path.name
        for path in Path(offline_rl.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if any(map(is_private, dotted_names(node)))
    }
    assert users == {"minari_private.py", "ray_private.py", "torch_private.py"}

"""Writes a policy as ONNX, and checks that the file acts as the policy does."""

import io
import json
import logging
import warnings
from collections.abc import Collection, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from offline_rl.cures import cure
from offline_rl.episodes.source_table_naming import CATEGORY_BLANKS
from offline_rl.episodes.spaces import leaves
from offline_rl.errors import InputError, OfflineRLError, suggestion, warn
from offline_rl.extras import require_extra
from offline_rl.fs.atomic import write_atomically
from offline_rl.fs.paths import AnyPath, locate
from offline_rl.policy.module_policy import ModulePolicy
from offline_rl.policy.policy import Policy
from offline_rl.policy.saving import load_policy
from offline_rl.policy.step_graph import NEXT_STATE, STATE, StepGraph

_OPSET = 20
_ML_OPSET = 2
_METADATA_KEY = "offline_rl"
_CHECKED_STEPS = 4
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class ExportedModel:
    path: AnyPath
    inputs: dict[str, str]
    """The type and shape of each input, by name."""
    outputs: dict[str, str]


def export_policy(
    policy: Any, out: AnyPath | str, *, module: str | None = None, allow: Collection[str] = (), force: bool = False
) -> ExportedModel:
    """Writes one module as ONNX, with its connectors inside. `policy` is a Policy, a run or as for `load_policy`."""
    for package in ("onnx", "onnxruntime", "onnxscript"):
        require_extra(package, "onnx", "Exporting")
    path = locate(out).resolve()
    if path.suffix != ".onnx" or path.is_dir():
        raise InputError(f"A policy is exported to a file whose name ends in .onnx, not to {path}.")
    if path.is_file() and not force and not _is_exported(path):
        raise InputError(
            f"That would overwrite {path}, which is no exported policy. Choose another name, or pass "
            f"{cure(force=True)}."
        )
    policy = policy if isinstance(policy, Policy) else load_policy(getattr(policy, "path", policy), allow=allow)
    if module is None and len(policy.modules) > 1:
        raise InputError(f"A file holds one module. Choose with {cure(module=...)}, from: {', '.join(policy.modules)}.")
    if module is not None and module not in policy.modules:
        raise InputError(f"The policy has no module {module!r}. {suggestion(module, policy.modules)}")
    module_policy = policy.modules[module or next(iter(policy.modules))]

    graph = StepGraph(module_policy).eval()
    model, rows = _trace_with_fallback(graph)
    _check_matches_torch(graph, model, rows)
    _add_vocabularies(model, module_policy)
    metadata = {"updates": policy.updates, "agents": module_policy.agents, "spaces": module_policy.spaces.to_json()}
    if policy.provenance is not None:
        # The file leaves this machine, so it names none of its folders.
        metadata["provenance"] = policy.provenance | {"run": policy.provenance.get("run_name")}
    model.metadata_props.add(key=_METADATA_KEY, value=json.dumps(metadata))
    session = _session(model)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, model.SerializeToString())
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    return ExportedModel(path, _types_and_shapes(session.get_inputs()), _types_and_shapes(session.get_outputs()))


def _types_and_shapes(tensors: Sequence[Any]) -> dict[str, str]:
    """Describes a session's inputs or outputs, as in `{"obs": "float [batch, 4]"}`."""
    return {
        tensor.name: f"{tensor.type.removeprefix('tensor(')[:-1]} [{', '.join(map(str, tensor.shape))}]"
        for tensor in tensors
    }


def _is_exported(path: AnyPath) -> bool:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        return any(entry.key == _METADATA_KEY for entry in onnx.load_from_string(path.read_bytes()).metadata_props)
    except DecodeError:
        return False


def _trace_with_fallback(graph: StepGraph) -> tuple[Any, int]:
    """The ONNX model and a batch size that it accepts. If a dynamic batch size fails, the size is fixed at 1."""
    try:
        return _trace(graph, dynamic_batch=True), 5
    except Exception:
        try:
            model = _trace(graph, dynamic_batch=False)
        except Exception as error:
            raise InputError(
                "A piece or the encoder cannot be exported. It must use torch operations only, and not branch on "
                f"their values. torch says: {str(error.__cause__ or error).strip().splitlines()[0]}"
            ) from error
    warn("The model takes batches of one, since a piece or the encoder fixes the size. Write x.shape[0] for len(x).")
    return model, 1


def _trace(graph: StepGraph, dynamic_batch: bool) -> Any:
    # An unusual size, which the tracer cannot confuse with another axis.
    examples = graph.examples(7 if dynamic_batch else 1)
    shapes = (tuple({0: torch.export.Dim.DYNAMIC} for _ in examples),) if dynamic_batch else None
    disabled_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()), torch.no_grad():
            warnings.simplefilter("ignore")
            exported = torch.export.export(graph, tuple(examples.values()), dynamic_shapes=shapes, strict=False)
            program = torch.onnx.export(
                exported,
                input_names=list(examples),
                output_names=graph.output_names(),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    finally:
        logging.disable(disabled_level)
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        # They hold stack traces, with the paths of this machine.
        node.ClearField("metadata_props")
    model.graph.ClearField("value_info")
    if dynamic_batch:
        for tensor in [*model.graph.input, *model.graph.output]:
            tensor.type.tensor_type.shape.dim[0].dim_param = "batch"
    return model


def _session(model: Any) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def _check_matches_torch(graph: StepGraph, model: Any, rows: int) -> None:
    session = _session(model)
    inputs = graph.examples(rows)
    generator = torch.Generator().manual_seed(0)
    for _ in range(_CHECKED_STEPS):
        for name, tensor in inputs.items():
            if tensor.is_floating_point() and not name.startswith(STATE):
                tensor.normal_(generator=generator)
        with torch.no_grad():
            expected = dict(zip(graph.output_names(), graph(*inputs.values()), strict=True))
        actual = session.run(list(expected), {name: tensor.numpy() for name, tensor in inputs.items()})
        for (name, torch_output), onnx_output in zip(expected.items(), actual, strict=True):
            if torch_output.shape != onnx_output.shape or not np.allclose(
                torch_output.numpy(), onnx_output, _TOLERANCE, _TOLERANCE
            ):
                raise OfflineRLError(f"In ONNX, {name} differs from the policy's own, so nothing was written.")
            if name.startswith(NEXT_STATE):
                inputs[STATE + name.removeprefix(NEXT_STATE)] = torch_output.clone()


def _add_vocabularies(model: Any, module: ModulePolicy) -> None:
    """Makes the model take and return the table's category values in place of their indices.

    An unknown word is read as "other" or else as -1, which is invalid. "No action" is an empty string.
    """
    from onnx import TensorProto, helper

    naming = module.spaces.naming
    vocabularies = naming.vocabularies
    observation_leaves = leaves(module.spaces.observation, "obs")
    categorical = [tensor for tensor in (*model.graph.input, *model.graph.output) if tensor.name in vocabularies]
    for tensor in categorical:
        words = vocabularies[tensor.name]
        indices = list(range(len(words)))
        # The existing nodes keep working on indices, under a new name.
        index_name = f"{tensor.name}/number"
        for node in model.graph.node:
            for names in (node.input, node.output):
                names[:] = [index_name if name == tensor.name else name for name in names]
        if tensor.name in observation_leaves:
            # A missing value is not a new category.
            blanks = sorted({*CATEGORY_BLANKS, *map(str.upper, CATEGORY_BLANKS), "NaN", "Null"} - set(words))
            mapping: dict[str, Any] = {
                "keys_strings": [*words, *blanks],
                "values_int64s": indices + [-1] * len(blanks),
                "default_int64": naming.other_codes().get(tensor.name, -1),
            }
            model.graph.node.insert(
                0, helper.make_node("LabelEncoder", [tensor.name], [index_name], None, None, "ai.onnx.ml", **mapping)
            )
        elif tensor.name in naming.numeric:
            tensor.type.tensor_type.elem_type = _add_lookup_table(
                model, index_name, tensor.name, naming.values_of(tensor.name)
            )
            continue
        else:
            mapping = {"keys_int64s": indices, "values_strings": words, "default_string": ""}
            model.graph.node.append(
                helper.make_node("LabelEncoder", [index_name], [tensor.name], None, None, "ai.onnx.ml", **mapping)
            )
        tensor.type.tensor_type.elem_type = TensorProto.STRING
    if vocabularies:
        model.opset_import.append(helper.make_opsetid("ai.onnx.ml", _ML_OPSET))


def _add_lookup_table(model: Any, index_name: str, output: str, values: Sequence[Any]) -> Any:
    """Maps an index to its numeric value, and returns the output's type. "No action", -1, takes an extra last entry."""
    from onnx import helper, numpy_helper

    no_action = np.nan if isinstance(values[0], float) else min(min(values) - 1, -1)
    table = numpy_helper.from_array(np.array([*values, no_action]), f"{output}/values")
    model.graph.initializer.append(table)
    model.graph.node.append(helper.make_node("Gather", [table.name, index_name], [output]))
    return table.data_type

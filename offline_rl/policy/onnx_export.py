"""Writes a policy as ONNX, and checks that the file acts as the policy does."""

import io
import json
import logging
import warnings
from collections.abc import Collection, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from offline_rl.episodes.spaces import leaves
from offline_rl.errors import InputError, OfflineRLError, suggestion, warn
from offline_rl.fs.atomic import write_atomically
from offline_rl.fs.paths import AnyPath, locate
from offline_rl.policy.module_policy import ModulePolicy
from offline_rl.policy.policy import Policy
from offline_rl.policy.saving import load_policy
from offline_rl.policy.step_graph import NEXT_STATE, STATE, StepGraph

_OPSET, _WORDS_OPSET = 20, 2
_METADATA_KEY = "offline_rl"
_CHECKED_STEPS, _TOLERANCE = 4, 1e-4


@dataclass(frozen=True)
class Exported:
    path: AnyPath
    inputs: dict[str, str]
    """Each one's type and shape."""
    outputs: dict[str, str]


def export_policy(
    policy: Any, out: AnyPath | str, *, module: str | None = None, allow: Collection[str] = (), force: bool = False
) -> Exported:
    """Writes one module as ONNX, with its connectors inside. `policy` is a Policy, a run, or the folder of either."""
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if find_spec(name) is None]:
        raise InputError(f"Exporting needs more packages: pip install {' '.join(missing)}")
    path = locate(out).resolve()
    if path.suffix != ".onnx" or path.is_dir():
        raise InputError(f"A policy is exported to a file whose name ends in .onnx, not to {path}.")
    if path.is_file() and not force and not _is_exported(path):
        raise InputError(
            f"That would overwrite {path}, which is no exported policy. Choose another name, or pass --force."
        )
    policy = policy if isinstance(policy, Policy) else load_policy(getattr(policy, "path", policy), allow=allow)
    if module is None and len(policy.modules) > 1:
        raise InputError(f"A file holds one module. Choose with --module, from: {', '.join(policy.modules)}.")
    if module is not None and module not in policy.modules:
        raise InputError(f"The policy has no module {module!r}. {suggestion(module, policy.modules)}")
    chosen = policy.modules[module or next(iter(policy.modules))]

    graph = StepGraph(chosen).eval()
    model, rows = _traced(graph)
    _check(graph, model, rows)
    _speak_in_words(model, chosen)
    facts = {"updates": policy.updates, "agents": chosen.agents, "spaces": chosen.spaces.to_json()}
    model.metadata_props.add(key=_METADATA_KEY, value=json.dumps(facts))
    session = _session(model)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, model.SerializeToString())
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    inputs, outputs = (
        {own.name: f"{own.type.removeprefix('tensor(')[:-1]} [{', '.join(map(str, own.shape))}]" for own in side}
        for side in (session.get_inputs(), session.get_outputs())
    )
    return Exported(path, inputs, outputs)


def _is_exported(path: AnyPath) -> bool:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        return any(entry.key == _METADATA_KEY for entry in onnx.load_from_string(path.read_bytes()).metadata_props)
    except DecodeError:
        return False


def _traced(graph: StepGraph) -> tuple[Any, int]:
    """The model, and a batch size that it takes."""
    try:
        return _trace(graph, any_batch=True), 5
    except Exception:
        try:
            model = _trace(graph, any_batch=False)
        except Exception as error:
            raise InputError(
                "A piece or the encoder cannot be exported. It must use torch operations only, and not branch on "
                f"their values. torch says: {str(error.__cause__ or error).strip().splitlines()[0]}"
            ) from error
    warn("The model takes batches of one, since a piece or the encoder fixes the size. Write x.shape[0] for len(x).")
    return model, 1


def _trace(graph: StepGraph, any_batch: bool) -> Any:
    # An unusual size, which the tracer cannot confuse with another axis.
    examples = graph.examples(7 if any_batch else 1)
    shapes = (tuple({0: torch.export.Dim.DYNAMIC} for _ in examples),) if any_batch else None
    silenced = logging.root.manager.disable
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
        logging.disable(silenced)
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        # They hold stack traces, with the paths of this machine.
        node.ClearField("metadata_props")
    model.graph.ClearField("value_info")
    for own in [*model.graph.input, *model.graph.output] if any_batch else ():
        own.type.tensor_type.shape.dim[0].dim_param = "batch"
    return model


def _session(model: Any) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def _check(graph: StepGraph, model: Any, rows: int) -> None:
    session, inputs, noise = _session(model), graph.examples(rows), torch.Generator().manual_seed(0)
    for _ in range(_CHECKED_STEPS):
        for name, own in inputs.items():
            if own.is_floating_point() and not name.startswith(STATE):
                own.normal_(generator=noise)
        with torch.no_grad():
            expected = dict(zip(graph.output_names(), graph(*inputs.values()), strict=True))
        actual = session.run(list(expected), {name: own.numpy() for name, own in inputs.items()})
        for (name, ours), theirs in zip(expected.items(), actual, strict=True):
            if ours.shape != theirs.shape or not np.allclose(ours.numpy(), theirs, _TOLERANCE, _TOLERANCE):
                raise OfflineRLError(f"In ONNX, {name} differs from the policy's own, so nothing was written.")
            if name.startswith(NEXT_STATE):
                inputs[STATE + name.removeprefix(NEXT_STATE)] = ours.clone()


def _speak_in_words(model: Any, module: ModulePolicy) -> None:
    """Categories that were text become strings. An unknown word is read as -1, and no action is an empty string."""
    from onnx import TensorProto, helper

    vocabularies, observed = module.spaces.naming.vocabularies, leaves(module.spaces.observation, "obs")
    for end in [own for own in (*model.graph.input, *model.graph.output) if own.name in vocabularies]:
        words, inner = vocabularies[end.name], f"{end.name}/number"
        numbers = list(range(len(words)))
        for names in [side for node in model.graph.node for side in (node.input, node.output)]:
            names[:] = [inner if name == end.name else name for name in names]
        if end.name in observed:
            mapping: dict[str, Any] = {"keys_strings": words, "values_int64s": numbers, "default_int64": -1}
            model.graph.node.insert(
                0, helper.make_node("LabelEncoder", [end.name], [inner], None, None, "ai.onnx.ml", **mapping)
            )
        elif end.name in module.spaces.naming.numeric:
            end.type.tensor_type.elem_type = _look_up(model, inner, end.name, module.spaces.naming.values_of(end.name))
            continue
        else:
            mapping = {"keys_int64s": numbers, "values_strings": words, "default_string": ""}
            model.graph.node.append(
                helper.make_node("LabelEncoder", [inner], [end.name], None, None, "ai.onnx.ml", **mapping)
            )
        end.type.tensor_type.elem_type = TensorProto.STRING
    if vocabularies:
        model.opset_import.append(helper.make_opsetid("ai.onnx.ml", _WORDS_OPSET))


def _look_up(model: Any, choice: str, output: str, values: Sequence[Any]) -> Any:
    """Returns the output's type. No action is the choice -1, which takes the last entry."""
    from onnx import helper, numpy_helper

    none = np.nan if isinstance(values[0], float) else min(min(values) - 1, -1)
    table = numpy_helper.from_array(np.array([*values, none]), f"{output}/values")
    model.graph.initializer.append(table)
    model.graph.node.append(helper.make_node("Gather", [table.name, choice], [output]))
    return table.data_type

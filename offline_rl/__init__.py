"""Turn recorded decisions into a policy that people can trust."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from offline_rl.algorithms.base import Algorithm, Loss, Objective, Step, frozen
    from offline_rl.algorithms.bc import BC
    from offline_rl.algorithms.catalogue import algorithm_names
    from offline_rl.algorithms.cql import CQL
    from offline_rl.algorithms.iql import IQL
    from offline_rl.algorithms.marwil import MARWIL
    from offline_rl.algorithms.rebrac import ReBRAC
    from offline_rl.algorithms.td3_bc import TD3BC
    from offline_rl.connectors.actions import ChooseAction, ClipActions, UnsquashActions
    from offline_rl.connectors.batch import Batch, History, Sequences
    from offline_rl.connectors.connectors import Connectors
    from offline_rl.connectors.history import FrameStacking, PreviousActionsAndRewards
    from offline_rl.connectors.observations import FlattenObservations, InfoToObservation, MeanStdFilter
    from offline_rl.connectors.piece import ActionPiece, InputPiece, Piece, Setup, TargetPiece
    from offline_rl.connectors.pipeline import Pipeline
    from offline_rl.connectors.targets import NStep, Returns, RewardClipping, RewardScaling
    from offline_rl.connectors.window import Window
    from offline_rl.episodes.episode import Episode, MultiAgentEpisode
    from offline_rl.episodes.spaces import AgentSpaces
    from offline_rl.errors import (
        InputError,
        InUse,
        NotAllowed,
        NotFound,
        OfflineRLError,
        OfflineRLWarning,
        TrainingDiverged,
    )
    from offline_rl.estimation.results import Assessment, Estimate
    from offline_rl.evaluation.callbacks import Callback, Context
    from offline_rl.evaluation.results import Evaluation
    from offline_rl.evaluation.runner import EnvRunner
    from offline_rl.evaluation.wrapper import RecordEpisodes
    from offline_rl.jobs.estimate import estimate
    from offline_rl.jobs.evaluate import evaluate
    from offline_rl.jobs.record import record
    from offline_rl.jobs.sweep import Sweep, sweep
    from offline_rl.jobs.train import train
    from offline_rl.loading.offline_data import OfflineData
    from offline_rl.models.networks import Networks
    from offline_rl.policy.acting import Decision
    from offline_rl.policy.export import export_policy
    from offline_rl.policy.policy import Policy
    from offline_rl.policy.saving import load_policy
    from offline_rl.registry.catalogue import list_datasets
    from offline_rl.registry.curation import filter_dataset, merge_datasets, split_dataset
    from offline_rl.registry.database import Tables
    from offline_rl.registry.datasets import check_dataset, delete_dataset, open_dataset, verify_dataset
    from offline_rl.registry.exporting import export_dataset
    from offline_rl.registry.home import home_folder, storage_folder
    from offline_rl.registry.importing import import_dataset
    from offline_rl.registry.live import DatasetWriter, create_dataset
    from offline_rl.reports.dataset_report import report_dataset
    from offline_rl.reports.report import report
    from offline_rl.restrictions import restrict
    from offline_rl.runs.job import Job
    from offline_rl.runs.job_file import load_job
    from offline_rl.runs.run import Run
    from offline_rl.sources.access import check_source
    from offline_rl.sources.options import ImportOptions
    from offline_rl.storage.dataset import Dataset
    from offline_rl.storage.paths import locate

# Names resolve on first use, so that importing the package costs neither torch nor Ray.
_PUBLIC = {
    "algorithms.base": ["Algorithm", "Loss", "Objective", "Step", "frozen"],
    "algorithms.bc": ["BC"],
    "algorithms.catalogue": ["algorithm_names"],
    "algorithms.cql": ["CQL"],
    "algorithms.iql": ["IQL"],
    "algorithms.marwil": ["MARWIL"],
    "algorithms.rebrac": ["ReBRAC"],
    "algorithms.td3_bc": ["TD3BC"],
    "connectors.actions": ["ChooseAction", "ClipActions", "UnsquashActions"],
    "connectors.batch": ["Batch", "History", "Sequences"],
    "connectors.connectors": ["Connectors"],
    "connectors.history": ["FrameStacking", "PreviousActionsAndRewards"],
    "connectors.observations": ["FlattenObservations", "InfoToObservation", "MeanStdFilter"],
    "connectors.piece": ["ActionPiece", "InputPiece", "Piece", "Setup", "TargetPiece"],
    "connectors.pipeline": ["Pipeline"],
    "connectors.targets": ["NStep", "Returns", "RewardClipping", "RewardScaling"],
    "connectors.window": ["Window"],
    "episodes.episode": ["Episode", "MultiAgentEpisode"],
    "episodes.spaces": ["AgentSpaces"],
    "errors": [
        "InUse",
        "NotAllowed",
        "NotFound",
        "InputError",
        "OfflineRLError",
        "OfflineRLWarning",
        "TrainingDiverged",
    ],
    "evaluation.callbacks": ["Callback", "Context"],
    "evaluation.results": ["Evaluation"],
    "evaluation.runner": ["EnvRunner"],
    "estimation.results": ["Assessment", "Estimate"],
    "jobs.estimate": ["estimate"],
    "jobs.sweep": ["Sweep", "sweep"],
    "policy.export": ["export_policy"],
    "jobs.evaluate": ["evaluate"],
    "jobs.record": ["record"],
    "jobs.train": ["train"],
    "loading.offline_data": ["OfflineData"],
    "models.networks": ["Networks"],
    "policy.acting": ["Decision"],
    "policy.policy": ["Policy"],
    "policy.saving": ["load_policy"],
    "registry.catalogue": ["list_datasets"],
    "evaluation.wrapper": ["RecordEpisodes"],
    "registry.curation": ["filter_dataset", "merge_datasets", "split_dataset"],
    "registry.datasets": ["check_dataset", "delete_dataset", "open_dataset", "verify_dataset"],
    "registry.exporting": ["export_dataset"],
    "registry.importing": ["import_dataset"],
    "registry.live": ["DatasetWriter", "create_dataset"],
    "reports.dataset_report": ["report_dataset"],
    "reports.report": ["report"],
    "runs.job": ["Job"],
    "runs.job_file": ["load_job"],
    "runs.run": ["Run"],
    "restrictions": ["restrict"],
    "sources.access": ["check_source"],
    "sources.options": ["ImportOptions"],
    "registry.database": ["Tables"],
    "registry.home": ["home_folder", "storage_folder"],
    "storage.paths": ["locate"],
    "storage.dataset": ["Dataset"],
}

__all__ = [
    "BC",
    "CQL",
    "IQL",
    "MARWIL",
    "TD3BC",
    "ActionPiece",
    "AgentSpaces",
    "Algorithm",
    "Assessment",
    "Batch",
    "Callback",
    "ChooseAction",
    "ClipActions",
    "Connectors",
    "Context",
    "Dataset",
    "DatasetWriter",
    "Decision",
    "EnvRunner",
    "Episode",
    "Estimate",
    "Evaluation",
    "FlattenObservations",
    "FrameStacking",
    "History",
    "ImportOptions",
    "InUse",
    "InfoToObservation",
    "InputError",
    "InputPiece",
    "Job",
    "Loss",
    "MeanStdFilter",
    "MultiAgentEpisode",
    "NStep",
    "Networks",
    "NotAllowed",
    "NotFound",
    "Objective",
    "OfflineData",
    "OfflineRLError",
    "OfflineRLWarning",
    "Piece",
    "Pipeline",
    "Policy",
    "PreviousActionsAndRewards",
    "ReBRAC",
    "RecordEpisodes",
    "Returns",
    "RewardClipping",
    "RewardScaling",
    "Run",
    "Sequences",
    "Setup",
    "Step",
    "Sweep",
    "Tables",
    "TargetPiece",
    "TrainingDiverged",
    "UnsquashActions",
    "Window",
    "algorithm_names",
    "check_dataset",
    "check_source",
    "create_dataset",
    "delete_dataset",
    "estimate",
    "evaluate",
    "export_dataset",
    "export_policy",
    "filter_dataset",
    "frozen",
    "home_folder",
    "import_dataset",
    "list_datasets",
    "load_job",
    "load_policy",
    "locate",
    "merge_datasets",
    "open_dataset",
    "record",
    "report",
    "report_dataset",
    "restrict",
    "split_dataset",
    "storage_folder",
    "sweep",
    "train",
    "verify_dataset",
]


def __getattr__(name: str) -> Any:
    for module, names in _PUBLIC.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

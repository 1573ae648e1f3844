"""Options that several commands share."""

from typing import Annotated

import typer

Name = Annotated[str, typer.Option(help="The dataset's name. An existing one gets a new version.")]
DatasetArgument = Annotated[str, typer.Argument(help="NAME, NAME@VERSION or a version's folder.")]
RunArgument = Annotated[str, typer.Argument(help="A run's name, id or folder.")]
EngineOption = Annotated[str, typer.Option(metavar="auto|local|ray", help="Write in this process or through Ray Data.")]
EnvArgs = Annotated[
    list[str] | None,
    typer.Option("--env-arg", metavar="KEY=VALUE", help="An argument for the environment. Repeatable."),
]
MaxSteps = Annotated[
    int | None, typer.Option(min=1, help="Cut episodes off here. By default the environment's limit, or 10,000.")
]
Callbacks = Annotated[
    list[str] | None,
    typer.Option("--callback", metavar="MODULE:CLASS", help="A callback, or {type: MODULE:CLASS, ...}. Repeatable."),
]
Allow = Annotated[
    list[str] | None,
    typer.Option(
        "--allow-module", metavar="MODULE", help="Let a dataset, run or policy import this module. Repeatable."
    ),
]
POLICY_HELP = "A run, a policy's folder, a promoted NAME or NAME@VERSION, or MODULE:FUNCTION."
Behaviour = Annotated[
    str | None, typer.Option(metavar="logged|fitted", help="Where the logged actions' probabilities come from.")
]
FQEUpdates = Annotated[int | None, typer.Option(min=1, help="For fitting Q.")]
MaxSeconds = Annotated[float | None, typer.Option(help="For the estimates. By default as in the job.")]
LimitOptions = Annotated[
    list[str] | None,
    typer.Option("--limit", metavar="OUTCOME=log|NUMBER", help="A limit, beside the policy's own. Repeatable."),
]
Force = Annotated[bool, typer.Option("--force", help="Overwrite a file that offline-rl did not write.")]

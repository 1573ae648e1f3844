"""The options of an import."""

import re
from collections.abc import Collection
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt

from offline_rl.allow_lists import check_environment
from offline_rl.cures import cure
from offline_rl.errors import InputError, suggestion
from offline_rl.settings_base import Settings
from offline_rl.time_parsing import as_zone, duration_in_microseconds

Format = Literal[
    "minari",
    "d4rl",
    "d3rlpy",
    "npz",
    "rllib",
    "parquet",
    "csv",
    "jsonl",
    "json",
    "xlsx",
    "arrow",
    "lerobot",
    "robomimic",
    "rlds",
    "zarr",
]
BoundaryRule = Literal["any", "last-terminal", "timeouts"]
ROLES = (
    "episode",
    "step",
    "time",
    "group",
    "agent",
    "obs",
    "next_obs",
    "action",
    "reward",
    "cost",
    "outcome",
    "terminated",
    "truncated",
    "done",
    "start",
    "success",
    "action_prob",
    "action_logp",
    "action_mask",
    "info",
    "extra",
)
_COMMON_OPTIONS = frozenset({"format", "env", "action_space", "time_limit", "clip_actions", "max_expansion"})


def _known_role(role: str) -> str:
    if role not in ROLES:
        raise ValueError(f"there is no role called {role!r}. {suggestion(role, ROLES)}")
    return role


def _allowed_environment(name: str) -> str:
    check_environment(name, {})
    return name


def _valid_duration(text: str) -> str:
    duration_in_microseconds(text)
    return text


def _valid_missing_rule(rule: str) -> str:
    if not re.fullmatch(r"error|cut|ffill:[1-9][0-9]*", rule):
        raise ValueError(f"expected error, cut, or ffill with a number of rows as in ffill:3, got {rule!r}")
    return rule


def _valid_zone(name: str) -> str:
    as_zone(name)
    return name


def _valid_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"there is no text encoding called {name!r}") from None
    return name


def _valid_image_size(size: object) -> str:
    text = ",".join(map(str, size)) if isinstance(size, list | tuple) else str(size)
    if not (match := re.fullmatch(r"\s*([1-9]\d{0,4})\s*[,x]\s*([1-9]\d{0,4})\s*", text)):
        raise ValueError(f"expected a height and a width, as in 96,128, got {size!r}")
    return f"{match[1]},{match[2]}"


def _not_zero(reward: float) -> float:
    if not reward:
        raise ValueError("expected a reward other than 0")
    return reward


ImageSize = Annotated[str, BeforeValidator(_valid_image_size, json_schema_input_type=str | list[int])]
Patterns = Annotated[
    list[str],
    BeforeValidator(lambda names: [names] if isinstance(names, str) else names, json_schema_input_type=str | list[str]),
]


class ImportOptions(Settings):
    """The options of `import_dataset`."""

    format: Format | None = None
    """One of the formats under Sources. By default it is detected from the content."""
    env: Annotated[str, AfterValidator(_allowed_environment)] | None = None
    """The environment that the data came from. It supplies the spaces, and evaluates policies by default."""
    action_space: str | None = None
    """`discrete:N` or `box:LOW:HIGH`. By default the environment's, the source's own, or that of the actions."""
    boundaries: BoundaryRule = "any"
    """Which flags end an episode: `any`; only the `last-terminal` of a run of them, or a timeout; `timeouts` alone."""
    time_limit: PositiveInt | None = None
    """An episode that terminated after this many steps or more is stored as truncated."""
    clip_actions: bool = False
    """Whether actions that are out of bounds are stored clipped."""
    actions_normalised: bool | None = None
    """RLlib. Whether it had `normalize_actions` on, as it has by default, and so stored -1 to 1 for the bounds."""
    max_expansion: PositiveInt = 200
    """How many times its own size a compressed file may hold, beyond the first 64 MB."""
    columns: dict[Annotated[str, AfterValidator(_known_role)], Patterns] = Field(default={})
    """The columns of each role: names, comma lists or globs."""
    categorical: Patterns = Field(default=[])
    """Columns whose values are categories, though they look like numbers."""
    episode_every: (
        Annotated[str, AfterValidator(lambda text: text if text in ("row", "file") else _valid_duration(text))] | None
    ) = None
    """A period such as `1d` at which to cut a running log; `row` for one-step episodes; or `file`."""
    episode_length: Annotated[int, Field(gt=0, lt=2**31)] | None = None
    """An episode that has not ended after this many rows is truncated, and the next one starts."""
    reward_delay: int = Field(default=0, ge=0, lt=2**31)
    """How many rows after its action a reward is logged."""
    max_gap: Annotated[str, AfterValidator(_valid_duration)] | None = None
    """Cuts wherever two rows are further apart than a period such as `30min`."""
    missing: Annotated[str, AfterValidator(_valid_missing_rule)] = "error"
    """What a missing value does: `error`; `cut` the episode there; `ffill:N` for up to N rows, then cut."""
    placeholders: Literal["error", "missing", "keep"] = "error"
    """What a stray value such as -9999 does: `error`; count as `missing`; or `keep`."""
    time_format: str | None = None
    """How times are written: like `%d/%m/%Y`; `unix` or `unix-ms`, `-us`, `-ns`; or `spreadsheet` days."""
    timezone: Annotated[str, AfterValidator(_valid_zone)] | None = None
    """The zone of times that name none, and of `episode_every`'s days: like `Europe/Berlin` or `+08:00`."""
    encoding: Annotated[str, AfterValidator(_valid_encoding)] | None = None
    """Text files. Needed unless it is UTF-8, UTF-16 or Windows-1252: like `cp1251` or `shift_jis`."""
    header: bool = True
    """CSV and Excel. Whether the first row names the columns. If not, they are called 0, 1, 2 and so on."""
    sheet: str | None = None
    """Excel. The worksheet to read. By default every visible one that holds a table."""
    decimal: Literal[".", ","] | None = None
    """CSV. The decimal mark, where that is ambiguous."""
    split: str | None = None
    """Robot data. A split or mask, a range of episodes, or both: like `valid`, `[:90]` or `train[:100]`."""
    video: bool = True
    """Robot data. Whether videos and images are read."""
    image_size: ImageSize | None = None
    """Robot data. The height and width to which every image is resized: like `96,128`."""
    only_successes: bool = False
    """Robot data. Whether episodes that are not marked as successes are left out."""
    success_reward: Annotated[float, AfterValidator(_not_zero)] | None = None
    """Robot data. Added to the last reward of each episode that is marked as a success, which then terminates."""

    @property
    def image_shape(self) -> tuple[int, int] | None:
        if self.image_size is None:
            return None
        height, width = self.image_size.split(",")
        return int(height), int(width)

    @property
    def period(self) -> int | None:
        """The period of `episode_every` in microseconds, if it names one."""
        every = self.episode_every
        return None if every is None or every in ("row", "file") else duration_in_microseconds(every)

    def non_defaults(self) -> dict[str, object]:
        return self.model_dump(exclude_defaults=True)

    def refuse_all_but(self, supported: Collection[str], what: str) -> None:
        """Refuses any option that is set but that this kind of source, described by `what`, would ignore."""
        if unsupported := self.non_defaults().keys() - _COMMON_OPTIONS - set(supported):
            name = min(unsupported)
            value = getattr(self, name)
            option = cure(**{name: value if isinstance(value, bool) else ...})
            raise InputError(f"{option} does not apply to {what}. Leave it out.")

"""Downloads `hf://` sources from the Hugging Face Hub into its own cache, with the user's own token."""

import glob
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from offline_rl.errors import InputError, StorageError
from offline_rl.sources.files import VIDEO_SUFFIXES
from offline_rl.sources.robots.folder import leads_outside

_ADDRESS = re.compile(r"hf://(?:datasets/)?(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?(?:/(?P<path>.*))?")
_PARALLEL_DOWNLOADS = 8


@dataclass(frozen=True)
class HubSnapshot:
    repo: str
    folder: Path
    """Named after the commit, so that later downloads are of the same one."""
    path: Path
    """The file, folder or glob that the address names."""

    def name_of(self, path: Path) -> str:
        return f"hf://datasets/{self.repo}/{path.relative_to(self.folder).as_posix()}".removesuffix("/.")

    def download(self, paths: Sequence[Path]) -> None:
        """Fetches more files. Those that the repository lacks stay missing."""
        from huggingface_hub import errors, hf_hub_download

        def download_one(path: Path) -> None:
            name = path.relative_to(self.folder).as_posix()
            with _explaining_errors(self.name_of(path)):
                try:
                    hf_hub_download(self.repo, name, repo_type="dataset", revision=self.folder.name)
                except errors.EntryNotFoundError as error:
                    if isinstance(error, errors.LocalEntryNotFoundError):
                        raise

        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as threads:
            list(threads.map(download_one, [path for path in paths if not path.exists()]))


def fetch(address: str) -> HubSnapshot:
    """Downloads everything but the videos, most of which an import may not need."""
    from huggingface_hub import snapshot_download

    match = _ADDRESS.fullmatch(address)
    if match is None or leads_outside(match["path"] or ""):
        raise InputError(f"{address} is no address of a dataset. Write hf://datasets/OWNER/NAME[@REVISION][/PATH].")
    path = (match["path"] or "").strip("/")
    with _explaining_errors(address):
        folder = snapshot_download(
            match["repo"],
            repo_type="dataset",
            revision=match["revision"] and unquote(match["revision"]),
            allow_patterns=[path, path.replace("**/", ""), f"{path}/*"] if path else None,
            ignore_patterns=[f"*{suffix}" for suffix in VIDEO_SUFFIXES],
        )
    snapshot = HubSnapshot(match["repo"], Path(folder), Path(folder, path))
    if glob.escape(path) == path and not snapshot.path.exists():
        raise InputError(f"{address} does not exist, or holds no files.")
    return snapshot


@contextmanager
def _explaining_errors(address: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.RevisionNotFoundError:
        raise InputError(f"The Hub has no such revision as that of {address}. Name a branch, tag or commit.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"The Hub has no dataset at {address}, or it is private or gated. Check the name, or set HF_TOKEN."
        ) from None
    # The Hub's client raises the errors of whichever HTTP library its release uses.
    except Exception as error:
        raise StorageError(f"Cannot download {address}: {error}") from None

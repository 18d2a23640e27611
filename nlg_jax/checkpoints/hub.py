"""Downloads the files of one commit of a Hugging Face hub repository into the hub's cache."""

import re
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub
from absl import logging
from huggingface_hub import constants, errors, file_download, utils

from nlg_jax.core.errors import InputError

# Upper bounds on HF_HUB_ETAG_TIMEOUT for resolving a revision, with and without a cached commit.
MAX_CACHED_TIMEOUT_SECONDS = 10
MAX_UNCACHED_TIMEOUT_SECONDS = 60
COMMIT_HASH = re.compile(r"[0-9a-f]{40}")
# huggingface_hub raises ValueError, KeyError or TypeError for a malformed response, and hf_xet
# raises RuntimeError for a failed transfer.
REQUEST_ERRORS = (httpx2.HTTPError, OSError, ValueError, KeyError, TypeError, RuntimeError)


class DelayedProgressBar(utils.tqdm):
    """A progress bar that appears only after 2 seconds, so small downloads print nothing."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": 2})


class HubSnapshot:
    """Resolves `revision` once, so that every file comes from the same commit.

    If the hub fails or times out, the snapshot is the cached commit of `revision`, and no further
    request is sent.

    Args:
        repository: A model's name on the hub, such as "openai-community/gpt2".
        revision: A branch, tag or commit hash.

    Attributes:
        revision: The resolved commit hash.
        directory: The cache directory for the files of that commit.

    Raises:
        InputError: If `revision` is invalid, or the hub fails and no commit of it is cached.
    """

    def __init__(self, repository: str, revision: str) -> None:
        if not isinstance(revision, str) or not re.fullmatch(r"\w[\w.+-]*(/\w[\w.+-]*)*", revision):
            raise InputError(
                f"revision must be a branch, a tag or a commit hash, not {revision!r}."
            )
        self._repository = repository
        self._requested_revision = revision
        directory_name = file_download.repo_folder_name(repo_id=repository, repo_type="model")
        self._cache_directory = Path(constants.HF_HUB_CACHE).expanduser() / directory_name
        self._reference_file = self._cache_directory / "refs" / revision
        self._file_names: set[str] | None = None  # None if the hub did not list them.
        self._resolution_error: Exception | None = None
        self.revision = self._resolve_revision()
        self.directory = self._cache_directory / "snapshots" / self.revision

    def fetch_files(self, file_names: Iterable[str]) -> None:
        """Downloads files into `directory`, unless resolving the revision has failed.

        Args:
            file_names: Files that the commit does not have, or that are cached, are skipped.

        Raises:
            InputError: If a download fails.
        """
        if self._resolution_error is not None:
            return
        for name in file_names:
            if not self.may_have_file(name):
                continue
            try:
                huggingface_hub.hf_hub_download(
                    self._repository, name, revision=self.revision, tqdm_class=DelayedProgressBar
                )
            except REQUEST_ERRORS as error:
                if self._file_names is None and isinstance(error, errors.RemoteEntryNotFoundError):
                    continue
                raise InputError(
                    f"Cannot download {name} of {self._repository}. {self._describe_error(error)}"
                ) from error
        if not self._reference_file.exists():
            self.update_reference()

    def may_have_file(self, file_name: str) -> bool:
        """Returns False if the hub has listed the commit's files, and `file_name` is not one."""
        return self._file_names is None or file_name in self._file_names

    def require_cached(self, file_names: Iterable[str]) -> None:
        """Raises `InputError` if the hub has failed and none of `file_names` is in the cache."""
        names = list(file_names)
        if self._resolution_error and not any((self.directory / name).exists() for name in names):
            raise InputError(
                f"The cached copy of {self._repository} has no {names[0]}, and the hub did not "
                f"provide it. {self._describe_error(self._resolution_error)}"
            )

    def update_reference(self) -> None:
        """Points the cached reference of the requested branch or tag to this commit.

        Call it once the weights are complete: until then, an earlier commit is the better fallback.
        """
        if self.revision in (self._requested_revision, self._read_cached_commit()):
            return
        temporary_file = self._reference_file.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            temporary_file.parent.mkdir(parents=True, exist_ok=True)
            temporary_file.write_text(self.revision, encoding="ascii")
            temporary_file.replace(self._reference_file)
        except OSError as error:  # A read-only cache still serves its files.
            logging.warning("Cannot update %s: %s", self._reference_file, error)

    def _read_cached_commit(self) -> str | None:
        commit = self._requested_revision
        if self._reference_file.is_file():
            commit = self._reference_file.read_text(encoding="ascii", errors="replace").strip()
        is_cached = (
            COMMIT_HASH.fullmatch(commit)
            and (self._cache_directory / "snapshots" / commit).is_dir()
        )
        return commit if is_cached else None

    def _resolve_revision(self) -> str:
        cached_commit = self._read_cached_commit()
        requested = self._requested_revision
        max_timeout = MAX_CACHED_TIMEOUT_SECONDS if cached_commit else MAX_UNCACHED_TIMEOUT_SECONDS
        try:
            model_info = huggingface_hub.HfApi().model_info(
                self._repository,
                revision=requested,
                timeout=min(constants.HF_HUB_ETAG_TIMEOUT, max_timeout),
            )
            commit = str(model_info.sha)
            if not COMMIT_HASH.fullmatch(commit):
                raise errors.FileMetadataError(f"{commit!r} is not a commit hash")
            if COMMIT_HASH.fullmatch(requested) and commit != requested:
                raise errors.FileMetadataError(f"it has commit {commit} instead of {requested}")
        except REQUEST_ERRORS as error:
            cause = self._describe_error(error)
            is_deleted = isinstance(error, errors.RevisionNotFoundError)
            if cached_commit is None or (is_deleted and cached_commit != requested):
                raise InputError(
                    f"{self._repository!r} is not a directory, and the hub did not provide it. "
                    f"{cause}"
                ) from error
            if not isinstance(error, errors.OfflineModeIsEnabled):
                logging.warning(
                    "Using the cached commit %s of %s. %s", cached_commit, self._repository, cause
                )
            self._resolution_error = error
            return cached_commit
        if model_info.siblings:
            self._file_names = {file.rfilename for file in model_info.siblings}
        return commit

    def _describe_error(self, error: BaseException) -> str:
        """Returns the cause of a failed request and its remedy, in full sentences."""
        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            error = error.__cause__
        endpoint = constants.ENDPOINT
        match error:
            case errors.OfflineModeIsEnabled():
                return "HF_HUB_OFFLINE is set. Unset it to download the model."
            case errors.GatedRepoError():
                return "It is gated: accept its terms on the hub, then run `hf auth login`."
            case errors.RevisionNotFoundError():
                return f"It has no revision {self._requested_revision!r}."
            case errors.HFValidationError():
                return f"The name is not valid: {error}"
            case errors.HfHubHTTPError() | httpx2.HTTPStatusError():
                return _describe_status(error.response.status_code)
            case httpx2.TimeoutException():
                return f"The request to {endpoint} timed out. Check the network, and try again."
            case httpx2.ConnectError() | httpx2.ProxyError():
                return f"Cannot connect to {endpoint} ({error}). Check the network and the proxy."
            case httpx2.TransportError():
                return f"The connection to {endpoint} was interrupted ({error}). Try again."
            case OSError(errno=int()):
                return f"Cannot write to the cache {self._cache_directory}: {error.strerror}."
            case errors.FileMetadataError() | ValueError() | KeyError() | TypeError():
                return (
                    f"The response from {endpoint} is not a valid hub response ({error!s:.120}). "
                    "A proxy or a login page may have sent HTML instead: check the network and "
                    "HF_ENDPOINT."
                )
        first_line = str(error).partition("\n")[0].rstrip(".")
        return f"The download failed ({first_line}). Try again."


def _describe_status(status: int) -> str:
    if status == httpx2.codes.TOO_MANY_REQUESTS:
        return (
            "The hub's rate limit was reached (HTTP 429). Try again later, or run `hf auth login` "
            "for a higher limit."
        )
    if httpx2.codes.is_server_error(status):
        return f"The hub had a server error (HTTP {status}). Try again later."
    if status in (httpx2.codes.UNAUTHORIZED, httpx2.codes.NOT_FOUND):
        return (
            f"Check the spelling of the name and of any revision (HTTP {status}). A private model "
            "needs `hf auth login`."
        )
    return f"The hub rejected the request (HTTP {status}). Check your token and any proxy."

"""Brings a checkpoint from the hub: the small files first, so that a model is refused before its weights come."""

import contextlib
import functools
import json
import logging
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import filelock
from huggingface_hub import HfApi, constants, errors, get_cached_repo_tree, hf_hub_download

from architectures.registry import ARCHITECTURES, generates, identify
from pipelines.checkpoints.description import read_json
from pipelines.checkpoints.gguf_tags import choose_tagged, gguf_models, with_tag
from pipelines.checkpoints.source import DESCRIPTION_FILES, Source
from pipelines.errors import PipelinesError
from pipelines.system.atomic import check_space, staged_file

Answer = TypeVar("Answer")
_TIMEOUT = 10
_TOO_MANY_REQUESTS = 429
_RETRIES = 5
_LONGEST_WAIT = 300
_log = logging.getLogger("pipelines")


def _listing_file(source: Source, commit: str) -> Path:
    return source.hub_folder() / "listings" / f"{commit}.json"


def cached_listing(source: Source, commit: str) -> dict[str, int]:
    """Tells a file that was never downloaded from one that the repository lacks. Not every program leaves one."""
    if (ours := _listing_file(source, commit)).is_file():
        return json.loads(ours.read_bytes())
    try:
        return {file.path: file.size for file in get_cached_repo_tree(source.repository, revision=commit)}
    except errors.CachedRepoTreeNotFoundError:
        return {}


def _response_behind(error: BaseException | None) -> Any:
    """The hub client reports many a refusal as a fault of the connection, and keeps the response in the cause."""
    while error and getattr(error, "response", None) is None:
        error = error.__cause__
    return getattr(error, "response", None)


def _patiently(ask: Callable[[], Answer]) -> Answer:
    """Asks again when the hub says to wait."""
    for attempt in range(_RETRIES):
        try:
            return ask()
        except Exception as error:
            response = _response_behind(error)
            if response is None or response.status_code != _TOO_MANY_REQUESTS:
                raise
            told = response.headers.get("Retry-After", "")
            if (seconds := int(told) if told.isdecimal() else 2**attempt) > _LONGEST_WAIT:
                raise
        _log.info("The hub limits requests; trying again in %d s.", seconds)
        time.sleep(seconds)
    return ask()


class Repository:
    """One revision of a hub repository; or, if the hub cannot be reached, what the hub client has kept of it."""

    def __init__(self, source: Source, *, force: bool = False) -> None:
        self._source, self._force = source, force
        self._sizes: dict[str, int] = {}
        self._unreachable: Exception | None = None
        commit = source.known_commit()
        try:
            ask = functools.partial(HfApi().model_info, revision=source.revision, timeout=_TIMEOUT, files_metadata=True)
            info = _patiently(functools.partial(ask, source.repository))
            commit = info.sha
            self._sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        except Exception as error:  # The client lets its HTTP library's errors through.
            if force or not commit or not (source.hub_folder() / "snapshots" / commit).is_dir():
                raise self._explain(error) from error
            self._unreachable, self._sizes = error, cached_listing(source, commit)
        self.commit = str(commit)
        self.folder = source.hub_folder() / "snapshots" / self.commit

    @property
    def names(self) -> list[str]:
        return list(self._sizes)

    def find_tagged(self, tag: str) -> Path:
        """The GGUF file with this tag, or its first part."""
        models = gguf_models(self._sizes)
        if self._unreachable and not self._sizes:
            models = gguf_models(str(path.relative_to(self.folder)) for path in self.folder.rglob("*"))
            if not with_tag(models, tag):
                raise self._explain(self._unreachable) from self._unreachable
        return choose_tagged(models, self._source.repository, tag)

    def fetch_description(self) -> None:
        if self._unreachable and not self._sizes and (unknown := self._never_asked_for()):
            raise PipelinesError(
                f"{self._explain(self._unreachable)}. Another program left some of its files, but never asked for "
                f"{unknown}, which may change its results; to do without, give {self.folder} as the model"
            ) from self._unreachable
        self.fetch(name for name in self._sizes if any(Path("/", name).match(f"/{each}") for each in DESCRIPTION_FILES))

    def fetch(self, names: Iterable[str]) -> None:
        """Those that the repository has; whoever reads them names any that are missing."""
        wanted = [name for name in names if name in self._sizes]
        missing = [name for name in wanted if self._force or not (self.folder / name).is_file()]
        if not missing and (not wanted or self._source.known_commit() == self.commit):
            return
        if self._unreachable:
            raise self._explain(self._unreachable) from self._unreachable
        self._source.hub_folder().mkdir(parents=True, exist_ok=True)
        check_space(self._source.hub_folder(), sum(self._sizes[name] for name in missing))
        if missing:
            _log.info("Downloading %s of %s ...", missing[0] if len(missing) == 1 else "files", self._source.repository)
            self._remove_leftovers()
        download = functools.partial(hf_hub_download, self._source.repository)
        for name in missing:
            try:  # By its commit, because a branch may move meanwhile.
                _patiently(functools.partial(download, name, revision=self.commit, force_download=self._force))
            except errors.RemoteEntryNotFoundError as error:
                raise PipelinesError(f"{self._source.repository} lists {name}, but the hub lacks it") from error
            except Exception as error:
                raise self._explain(error) from error
        with contextlib.suppress(OSError, PipelinesError):  # A cache that has all the files may be read-only.
            self._remember()

    def _never_asked_for(self) -> str | None:
        """A file of settings that is neither cached nor, by the hub client's notes, absent from the repository."""
        absent = self._source.hub_folder() / ".no_exist" / self.commit
        needed = ["tokenizer_config.json"]
        if (self.folder / "config.json").is_file():
            config = read_json(self.folder / "config.json")
            if generates(config) and ARCHITECTURES[identify(config, pools=False)].kind != "encoder":
                needed.append("generation_config.json")
            elif "ForSequenceClassification" not in str(config.get("architectures")):
                needed.append("modules.json")
        return next(
            (name for name in needed if not any((each / name).exists() for each in (self.folder, absent))), None
        )

    def _remove_leftovers(self) -> None:
        """Of downloads that were killed. The hub client never resumes one, and holds a lock while it writes."""
        folder = self._source.hub_folder()
        for path in folder.glob("blobs/*.incomplete"):
            lock = folder.parent / ".locks" / folder.name / f"{path.name.partition('.')[0]}.lock"
            with contextlib.suppress(OSError), filelock.FileLock(lock, blocking=False):
                path.unlink()

    def _remember(self) -> None:
        """What a start without the hub needs: the revision's commit, and the names of its files.

        The client's `resolve_revision` would note the commit before its files have come, and the client's own listing
        takes a route that some mirrors lack.
        """
        notes = {_listing_file(self._source, self.commit): json.dumps(self._sizes)}
        if self._source.known_commit() != self.commit:
            notes[self._source.reference_file()] = self.commit
        for path, text in notes.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with staged_file(path) as staging:
                staging.write_text(text)

    def _explain(self, error: Exception) -> PipelinesError:
        name = self._source.repository
        response = _response_behind(error)
        status = response.status_code if response is not None else None
        if isinstance(error, errors.GatedRepoError):
            return PipelinesError(f"{name} is gated: accept its terms on huggingface.co, then run `hf auth login`")
        if isinstance(error, errors.RevisionNotFoundError):
            return PipelinesError(f"{name} has no revision {self._source.revision!r}")
        if status == 403:
            reason = response.headers.get("X-Error-Message", "it gave no reason")
            return PipelinesError(
                f"the hub forbids access to {name} (403: {reason}); check your token's permissions, any proxy's rules, "
                "and the spelling"
            )
        if status == _TOO_MANY_REQUESTS:
            return PipelinesError(
                f"the hub limits your requests (429), so {name} must wait; `hf auth login` raises that"
            )
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status in (401, 404):
            revision = f" at revision {self._source.revision!r}" if self._source.revision else ""
            return PipelinesError(
                f"model {name!r}{revision} was not found on this machine or on the hub; check the spelling, "
                "or run `hf auth login` if it is private"
            )
        if constants.HF_HUB_OFFLINE:
            return PipelinesError(f"{name} must be downloaded, but HF_HUB_OFFLINE is set; unset it")
        cause = str(error).partition("\n")[0] or type(error).__name__
        if status:
            cause = f"the hub answered {status}"
        return PipelinesError(f"could not download {name} ({cause}); run the command again to retry")

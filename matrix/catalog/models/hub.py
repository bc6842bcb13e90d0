"""Small files of a model on Hugging Face, or from its cache where it cannot be reached."""

from pathlib import Path

from narrowbench.matrix.base.errors import UsageError

_NOT_FOUND = 404


class Repository:
    def __init__(self, text: str) -> None:
        self._name, _, revision = text.partition("@")
        self._revision = revision or None
        self._place = f"{text!r} is no built-in model, file or folder, and Hugging Face"
        self._outage = _outage(self._name, self._revision)

    def require(self, file: str) -> Path:
        if found := self.fetch(file):
            return found
        if self._outage:
            raise UsageError(f"{self._place}'s cache lacks it, while {self._outage}")
        at = f" at the revision {self._revision!r}" if self._revision else ""
        raise UsageError(f"{self._place} has no {file} under that name{at}")

    def fetch(self, file: str) -> Path | None:
        """Fetch one file, or give None if the model has no such file.

        Offline this goes by the cache, as a server does.
        """
        from huggingface_hub import errors, hf_hub_download  # Slow to import.

        try:
            is_offline = bool(self._outage)
            return Path(
                hf_hub_download(
                    self._name, file, revision=self._revision, local_files_only=is_offline
                )
            )
        except errors.RevisionNotFoundError as error:
            raise UsageError(
                f"{self._name} has no branch, tag or commit {self._revision!r}"
            ) from error
        except errors.GatedRepoError as error:
            raise UsageError(
                f"{self._name} is gated: ask for access on Hugging Face, and set HF_TOKEN"
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise UsageError(
                f"{self._place} has no such model; a private one needs HF_TOKEN"
            ) from error
        except Exception as error:  # Its HTTP library, and so its errors, differ between versions.
            # A mirror's 404 lacks the header that makes it an EntryNotFoundError.
            if self._outage or _NOT_FOUND in (_status(error), _status(error.__cause__)):
                return None
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise UsageError(f"{self._place} did not give its {file}: {cause}") from error


def _outage(name: str, revision: str | None) -> str | None:
    """Say why Hugging Face cannot be reached, or give None if it can.

    This tries once, since a download would retry a dead connection for half a minute.
    """
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set"
    try:
        get_hf_file_metadata(hf_hub_url(name, constants.CONFIG_NAME, revision=revision))
    except Exception as error:
        return None if _status(error) else f"asking for it failed: {error}"
    return None


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)

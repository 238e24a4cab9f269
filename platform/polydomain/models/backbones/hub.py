"""Get files from the Hugging Face Hub, through its local cache."""

from dataclasses import dataclass
from pathlib import Path

from polydomain.errors import PolydomainError


@dataclass(frozen=True)
class HubFile:
    repository: str
    name: str

    def get_cached_path(self) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        path = try_to_load_from_cache(self.repository, self.name)
        return Path(path) if isinstance(path, str) else None

    def fetch(self) -> Path:
        """A cached file is not revalidated, so a machine without a network waits for no timeout."""
        from huggingface_hub import hf_hub_download

        try:
            return self.get_cached_path() or Path(hf_hub_download(self.repository, self.name))
        except Exception as error:  # The hub's client raises many unrelated types.
            raise PolydomainError(
                f"Cannot get {self.name} of {self.repository} from huggingface.co or its cache "
                f"(HF_HOME): {describe_error(error)} Set model.backbone=small to train without it."
            ) from error


def describe_error(error: BaseException) -> str:
    return str(error).partition("\n")[0] or type(error).__name__

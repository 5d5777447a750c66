"""What the registry holds for one category when a training run starts."""

from contextlib import suppress
from dataclasses import dataclass, field

from faultline.errors import ModelError
from faultline.inspection.card import ModelCard
from faultline.inspection.serialization import read_card
from faultline.registry.versions import CHALLENGER, CHAMPION, Registry, Version
from faultline.storage.tuning import Tuning


@dataclass(frozen=True)
class RegistryState:
    versions: tuple[Version, ...] = ()  # oldest first
    champion: Version | None = None
    # These two are None also if the champion's files are missing or corrupt.
    champion_directory: str | None = None
    champion_card: ModelCard | None = None
    # Of the challenger, if the gate has not decided on it, or else of the champion.
    latest_model_directory: str | None = None
    tuning: Tuning = field(default_factory=Tuning)  # the champion's

    def find_version(self, fingerprint: str) -> Version | None:
        return next((v for v in self.versions if v.fingerprint == fingerprint), None)

    def is_withdrawn(self, version: Version) -> bool:
        """Whether it was refused or rolled back, or an older version was promoted after it."""
        if version == self.champion or not version.status:
            return False
        is_newer = self.champion is not None and version.number > self.champion.number
        return is_newer or version.status in ("refused", "rolled back")


def read_registry_state(registry: Registry, category: str) -> RegistryState:
    versions = registry.list_versions(category)

    def fetch_model(version: Version | None) -> tuple[str, ModelCard] | tuple[None, None]:
        with suppress(ModelError):
            if version:
                directory = registry.fetch_model_directory(version)
                return directory, read_card(directory)
        return None, None

    champion = next((v for v in versions if CHAMPION in v.aliases), None)
    challenger = next((v for v in versions if CHALLENGER in v.aliases and not v.status), None)
    directory, card = fetch_model(champion)
    return RegistryState(
        tuple(versions),
        champion,
        directory,
        card,
        fetch_model(challenger)[0] or directory,
        Tuning.read_from(directory) if directory else Tuning(),
    )

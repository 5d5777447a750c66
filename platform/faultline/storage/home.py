"""FAULTLINE_HOME, and the path of everything in it."""

import os
import re
from dataclasses import dataclass

from faultline import filesystem
from faultline.hashing import hash_values

# The paths in a home that stored files refer to by absolute URI: console masks and the demo.
_RELOCATABLE_PATH = re.compile(r".*/(masks/[^/]+/[0-9a-f]{16,64}[.\w]*|demo/(?:plant/.+|results))")


@dataclass(frozen=True)
class Home:
    uri: str

    @classmethod
    def from_environment(cls) -> "Home":
        return cls(filesystem.normalize_uri(os.environ.get("FAULTLINE_HOME") or ".faultline"))

    @property
    def database(self) -> str:
        """The embedded MLflow database."""
        return f"{self.uri}/mlflow.db"

    @property
    def artifacts(self) -> str:
        """MLflow's artifacts, unless a tracking server stores them."""
        return f"{self.uri}/mlflow-artifacts"

    @property
    def champion_cache(self) -> str:
        return f"{self.uri}/champions.json"

    @property
    def features(self) -> str:
        """The feature cache: one directory for each encoder key."""
        return f"{self.uri}/features"

    @property
    def online(self) -> str:
        """The results of inspections over HTTP."""
        return f"{self.uri}/online"

    @property
    def alerts(self) -> str:
        """The webhook's active and undelivered events."""
        return f"{self.uri}/alerts"

    @property
    def demo(self) -> str:
        return f"{self.uri}/demo"

    def get_category_directory(self, kind: str, category: str) -> str:
        """`kind` is models, holdout, evidence, feedback, masks, settings, surveys or checks."""
        return f"{self.uri}/{kind}/{filesystem.escape_name(category)}"

    def get_model_directory(self, category: str, fingerprint: str) -> str:
        category_directory = self.get_category_directory("models", category)
        return f"{category_directory}/{filesystem.escape_name(fingerprint)}"

    def get_feature_directory(self, key: str) -> str:
        return f"{self.features}/{key}"

    def get_lock_uri(self, name: str) -> str:
        return f"{self.uri}/locks/{name}"

    def resolve_moved_uri(self, uri: str) -> str:
        """Maps a path stored before this home was moved to its current one. Keeps other URIs."""
        match = _RELOCATABLE_PATH.fullmatch(uri)
        moved_uri = f"{self.uri}/{match[1]}" if match else uri
        return moved_uri if moved_uri != uri and filesystem.path_exists(moved_uri) else uri

    def register_results_directory(self, results: str) -> None:
        """A directory inside the home is stored with its relative path too."""
        record = {"results": results}
        if results.startswith(f"{self.uri}/"):
            record["relative"] = results.removeprefix(f"{self.uri}/")
        filesystem.write_json(f"{self.uri}/archives/{hash_values(results)}.json", record)

    def list_results_directories(self) -> list[str]:
        """The output directories of scoring runs."""
        files = filesystem.walk_files(f"{self.uri}/archives")
        records = (filesystem.read_json(file.uri) for file in files if file.uri.endswith(".json"))
        return sorted(
            {
                f"{self.uri}/{record['relative']}"
                if "relative" in record
                else self.resolve_moved_uri(record["results"])
                for record in records
            }
        )

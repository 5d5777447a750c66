"""`faultline serve --model`: the inspection API for one exported model, in one process."""

import socket
from contextlib import closing

import uvicorn

from faultline.errors import NotFoundError
from faultline.models.runtime import Runtime
from faultline.serving.api_app import create_api_app
from faultline.serving.model_source import ServedModel
from faultline.serving.pipeline import InspectionPipeline
from faultline.serving.schemas import ModelStatus
from faultline.storage.exported_model import ModelFollower


class ExportedModelSource:
    """Serves the newest export in `directory` that loads."""

    def __init__(self, directory: str, runtime: Runtime) -> None:
        self._follower = ModelFollower(directory, runtime)

    async def get_champion(self, category: str) -> ServedModel:
        model = self._follower.current
        if category != model.category:
            raise NotFoundError(
                f"The category {category!r} has no champion: this server has only "
                f"{model.category!r}."
            )
        return ServedModel(model.category, model.version, model.inspector, model.card_json)

    def get_statuses(self) -> dict[str, ModelStatus]:
        model = self._follower.current
        return {model.category: ModelStatus(version=model.version, error=self._follower.error)}

    def close(self) -> None:
        self._follower.close()


def run_standalone_server(pipeline: InspectionPipeline, listener: socket.socket) -> None:
    """Serves until SIGINT or SIGTERM, and then finishes the requests in progress."""
    config = uvicorn.Config(
        create_api_app(pipeline),
        log_level="warning",
        lifespan="off",
        ws="none",
        timeout_keep_alive=90,
        timeout_graceful_shutdown=60,
    )
    with closing(pipeline):
        uvicorn.Server(config).run([listener])

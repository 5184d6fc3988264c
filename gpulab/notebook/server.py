"""The Jupyter server's part of the extension: the tutorials for the launcher card, and Bokeh."""

from pathlib import Path
from typing import Any

from jupyter_server.auth import authorized
from jupyter_server.base.handlers import APIHandler, JupyterHandler
from jupyter_server.utils import url_path_join
from tornado import web

from gpulab.errors import Error
from gpulab.notebook.bokeh_source import bokeh_source
from gpulab.notebook.tutorials import DEFAULT_FOLDER, copy_tutorials, tutorials


class TutorialsHandler(APIHandler):
    auth_resource = "contents"

    @web.authenticated
    @authorized
    def post(self) -> None:
        root = Path(self.contents_manager.root_dir)
        opened_on_them = (root / tutorials()[0].name).exists()
        try:
            first = copy_tutorials(root if opened_on_them else root / DEFAULT_FOLDER)
        except Error as error:
            # An HTTPError's message is a format, which the server would send as it stands.
            self.set_status(500)
            self.finish({"message": error.message})
        else:
            self.finish({"path": first.relative_to(root).as_posix()})


class BokehHandler(JupyterHandler):
    @web.authenticated
    def get(self) -> None:
        self.set_header("Content-Type", "text/javascript; charset=utf-8")
        self.finish(bokeh_source())


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: Any) -> None:
    handlers = {"tutorials": TutorialsHandler, "bokeh.js": BokehHandler}
    routes = [(url_path_join(server.base_url, "gpulab", name), h) for name, h in handlers.items()]
    server.web_app.add_handlers(".*$", routes)

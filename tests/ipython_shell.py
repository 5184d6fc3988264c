"""A real IPython, in this process, that keeps what each cell displays."""

from dataclasses import dataclass

import ipywidgets
from IPython.core.interactiveshell import InteractiveShell
from ipywidgets.widgets.widget import _instances
from traitlets.config import Config

WIDGET = "application/vnd.jupyter.widget-view+json"


@dataclass
class Outcome:
    value: object
    error: BaseException | None
    bundles: list

    @property
    def text(self):
        return "\n".join(bundle["text/plain"] for bundle in self.bundles if WIDGET not in bundle)

    @property
    def html(self):
        return "".join(bundle.get("text/html", "") for bundle in self.bundles)

    @property
    def widgets(self):
        return [_instances[b[WIDGET]["model_id"]] for b in self.bundles if WIDGET in b]

    @property
    def panels(self):
        return [widget for widget in self.widgets if isinstance(widget, ipywidgets.Tab)]


def open_tab(panel, title):
    panel.selected_index = panel.titles.index(title)
    return panel.children[panel.selected_index].children[0]


class Shell:
    def __init__(self):
        self.ipython = InteractiveShell.instance(
            config=Config({"HistoryManager": {"hist_file": ":memory:"}})
        )
        self.ns = self.ipython.user_ns
        self.ipython.display_pub.publish = lambda data, **_: self._bundles.append(data)
        self.ok("%load_ext gpulab\nimport numpy as np")

    def run(self, cell, **options):
        self._bundles = []
        result = self.ipython.run_cell(cell, store_history=True, **options)
        return Outcome(
            result.result, result.error_in_exec or result.error_before_exec, self._bundles
        )

    def ok(self, cell, **options):
        outcome = self.run(cell, **options)
        if outcome.error:
            raise outcome.error
        return outcome

    def close(self):
        self.ipython.restore_sys_module_state()
        InteractiveShell.clear_instance()

"""A real IPython, in this process, that keeps what each cell displays."""

import atexit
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
    records: list  # for each bundle, gpulab's metadata

    @property
    def text(self):
        static = (bundle for bundle in self.bundles if WIDGET not in bundle)
        return "\n".join(bundle["text/plain"] for bundle in static if "text/plain" in bundle)

    @property
    def html(self):
        return "".join(bundle.get("text/html", "") for bundle in self.bundles)

    @property
    def frames(self):
        return [_instances[b[WIDGET]["model_id"]] for b in self.bundles if WIDGET in b]

    @property
    def widgets(self):
        return [getattr(widget, "view", widget) for widget in self.frames]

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
        self.ipython.display_pub.publish = self._publish
        self._displays = {}
        self.ok("%load_ext gpulab\nimport numpy as np")

    def _publish(self, data, metadata=None, transient=None, update=False, **_):
        """An update replaces its output, in whichever cell that is."""
        display_id = (transient or {}).get("display_id")
        if not update:
            self._displays[display_id] = self._outcome, len(self._outcome.bundles)
        outcome, index = self._displays[display_id]
        outcome.bundles[index : index + 1] = [data]
        outcome.records[index : index + 1] = [(metadata or {}).get("gpulab")]

    def run(self, cell, **options):
        outcome = self._outcome = Outcome(None, None, [], [])
        result = self.ipython.run_cell(cell, store_history=True, **options)
        outcome.value = result.result
        outcome.error = result.error_in_exec or result.error_before_exec
        return outcome

    def ok(self, cell, **options):
        outcome = self.run(cell, **options)
        if outcome.error:
            raise outcome.error
        return outcome

    def close(self):
        atexit.unregister(self.ipython.atexit_operations)  # it collects garbage, for each shell
        self.ipython.restore_sys_module_state()
        InteractiveShell.clear_instance()

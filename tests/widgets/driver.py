"""Working the explorer through its widgets, without a browser."""

import html
import json
import re

import ipywidgets as w

import jaxviz as jv
from jaxviz.widgets.explorer import Gestures


def plain(markup):
    return html.unescape(re.sub("<.*?>", "", markup))


class Driver:
    def __init__(self, tree=None, plan=None, **options):
        self.explorer = jv.explore(tree, plan, **options)
        self.session = self.explorer._session

    def all(self, name):
        """The widgets of this name that are on show."""

        def walk(widget):
            if widget.layout.display != "none" and widget.layout.visibility != "hidden":
                yield widget
                for child in getattr(widget, "children", ()):
                    yield from walk(child)

        return [x for x in walk(self.explorer._box) if f"jv-{name}" in x._dom_classes]

    def __call__(self, name, value=None, index=0):
        widget = self.all(name)[index]
        if isinstance(widget, w.Button):
            widget.click()
        else:
            widget.value = value
        return self.explorer.plan

    def gesture(self, **message):
        [gestures] = [x for x in self.explorer._box.children if isinstance(x, Gestures)]
        gestures._handle_custom_msg(message, [])

    def click_row(self, label):
        self.gesture(row=self.rows[label])

    def text(self, name):
        return plain("".join(widget.value for widget in self.all(name)))

    @property
    def rows(self):
        """The label of each row of the map, with the number that a click on it sends."""
        found = re.findall(r'data-row="(\d+)".*?<bdi>(.*?)</bdi>', self.all("grid")[0].value)
        return {html.unescape(label): int(number) for number, label in found}

    @property
    def complaint(self):
        markup = self.all("message")[0].value
        return plain(markup) if "jv-error" in markup else ""

    @property
    def verdict(self):
        return self.all("verdict")[0].description[2:]

    @property
    def findings(self):
        tab = self.all("tabs")[0].value
        self("verdict")
        text = self.text("findings")
        self("tabs", tab)
        return text

    @property
    def drawing(self):
        return json.loads(self.all("plot")[0].drawing)

    @property
    def title(self):
        return plain(self.drawing["layout"]["title"]["text"])

    @property
    def specs(self):
        return {leaf.path: leaf.info.entries for leaf in self.session.preview.placement}

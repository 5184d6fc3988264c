"""A step's tile as a picture and as a table of numbers, with what is odd picked out."""

import math
from typing import Any

import numpy as np
from PIL import Image

from gpulab.measure.steps import Step, as_numbers, brief
from gpulab.notebook.markup import png_url

# Where a pixel stands for several elements, the last of these that it has shows.
ODD = {
    "padding": "#cfcfcf",
    "undefined": "#7d7d7d",
    "-inf": "#b06ad4",
    "inf": "#ffb300",
    "NaN": "#e53935",
}
RAMP = (20, 44, 86), (38, 128, 184), (196, 234, 242)
_LEVELS = 32
_ROW = 64  # a long vector is wrapped into rows of this length
ROWS, COLUMNS = 8, 8  # of numbers


class HeatMap:
    """The tile as a matrix: leading axes are stacked as rows. `kinds` counts from 1 in `ODD`."""

    def __init__(self, step: Step) -> None:
        self.name, self._tile = step.name, step.value
        shape = self._tile.shape
        wrapped = len(shape) == 1 and shape[0] % _ROW == 0
        self.numbers = as_numbers(self._tile).reshape(-1, _ROW if wrapped else (1, *shape)[-1])
        x = self.numbers.astype("f8")
        masks = step.padding, x == -np.inf, x == np.inf, np.isnan(x), step.undefined
        self.kinds = np.zeros(x.shape, "u1")
        for kind, mask in zip(("padding", "-inf", "inf", "NaN", "undefined"), masks, strict=True):
            self.kinds[mask.reshape(x.shape)] = 1 + list(ODD).index(kind)
        plain = self.numbers[self.kinds == 0]
        self.ends = (plain.min(), plain.max()) if plain.size else ()

    @property
    def legend(self) -> dict[str, str]:
        return {name: ODD[name] for n, name in enumerate(ODD, 1) if n in self.kinds}

    def picture(self, side: int) -> str:
        """At most `side` pixels each way."""
        low, high = (float(end) / 2 for end in self.ends or (0, 0))  # halves can't overflow
        x = np.where(self.kinds == 0, self.numbers.astype("f8") / 2, low)
        shares, kinds = (x - low) / (high - low) if high > low else 0 * x + 0.5, self.kinds
        for axis, length in enumerate(x.shape):
            starts = np.arange(0, length, run := -(-length // side))
            shares = np.add.reduceat(shares, starts, axis) / run
            kinds = np.maximum.reduceat(kinds, starts, axis)
        levels = np.where(kinds, _LEVELS - 1 + kinds, np.rint(shares * (_LEVELS - 1)))
        image = Image.fromarray(levels.astype("u1"))
        stops = np.linspace(0, len(RAMP) - 1, _LEVELS)
        ramp = np.stack([np.interp(stops, range(len(RAMP)), c) for c in np.transpose(RAMP)], 1)
        image.putpalette(
            ramp.astype("u1").tobytes() + bytes.fromhex("".join(ODD.values()).replace("#", ""))
        )
        return png_url(image)

    def first_odd(self) -> int:
        """The lane of the gravest kind."""
        return int(self.kinds.argmax())

    def _text(self, row: int, column: int) -> str:
        return "?" if self.kind_at(row, column) == "undefined" else brief(self.numbers[row, column])

    def kind_at(self, row: int, column: int) -> str:
        return ["", *ODD][self.kinds[row, column]]

    def around(self, row: int, column: int) -> dict[str, Any]:
        """The page of numbers that has this element, and the element in full."""
        rows, columns = (
            range(i - i % page, min(i - i % page + page, length))
            for i, page, length in zip(
                (row, column), (ROWS, COLUMNS), self.kinds.shape, strict=True
            )
        )
        shape, width = self._tile.shape, self.kinds.shape[1]
        index = lambda lane: tuple(map(int, np.unravel_index(lane, shape)))
        joined = lambda numbers: ", ".join(map(str, numbers))
        element, kind = index(row * width + column), self.kind_at(row, column)
        exact = "undefined" if kind == "undefined" else str(self._tile[element])
        past = ", past the array's edge" * (kind == "padding")
        return {
            "top": rows.start,
            "left": columns.start,
            "heads": [joined(index(r * width)[: max(len(shape) - 1, 1)]) for r in rows],
            "cells": [[[self._text(r, c), self.kind_at(r, c)] for c in columns] for r in rows],
            "element": f"{self.name}{f'[{joined(element)}]' if shape else ''} = {exact}{past}",
        }

    def size_px(self, width: int, height: int) -> tuple[int, int]:
        """Square elements if they fit, but no side too thin to click."""
        rows, columns = self.kinds.shape
        scale = min(width / columns, height / rows, 28)
        return max(math.floor(columns * scale), 24), max(math.floor(rows * scale), 24)

"""Turns matplotlib's figures into images. A figure stays open, and is shown again only if it changes."""

from __future__ import annotations

import builtins
from sys import modules

TYPE_CHECKING = False
if TYPE_CHECKING:
    from io import BytesIO
    from typing import Any


def render(figure: Any, buffer: BytesIO) -> None:
    figure.savefig(buffer, format="png")
    if hasattr(figure, "canvas"):
        if not hasattr(figure, "_is_shown"):
            # Any change makes a figure stale, but only until it is next drawn.
            figure.canvas.mpl_connect("draw_event", _forget_showing)
        figure._is_shown, figure.stale = True, False


def _forget_showing(event: Any) -> None:
    event.canvas.figure._is_shown = False


def show_figures() -> None:
    pyplot = modules["matplotlib.pyplot"]
    if "image" in vars(builtins) and (numbers := pyplot.get_fignums()):  # A plain program has no images.
        current = pyplot.gcf()
        for figure in map(pyplot.figure, numbers):
            if figure.stale or not getattr(figure, "_is_shown", False):
                vars(builtins)["image"](figure)
        pyplot.figure(current.number)

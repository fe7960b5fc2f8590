"""A matplotlib backend whose `show()` sends the open figures to the model."""

from importlib import import_module

from .figures import show_figures

FigureCanvas = import_module("matplotlib.backends.backend_agg").FigureCanvasAgg


def show(*, block: object = None) -> None:
    show_figures()

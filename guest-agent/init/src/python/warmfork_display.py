"""A cell's plots and tables, as lines of JSON. It imports no library that the code has not."""

from __future__ import annotations

import base64
import builtins
import importlib.machinery
import io
import json
import math
import sys
import threading
from typing import Any

MAX_ROWS = MAX_COLUMNS = 100
MAX_TEXT = 1000
PYPLOT = "matplotlib.pyplot"
IMAGE_METHODS = {
    "_repr_png_": "image/png",
    "_repr_jpeg_": "image/jpeg",
    "_repr_svg_": "image/svg+xml",
}

current = threading.local()


class Gallery:
    """What one cell shows."""

    def __init__(self) -> None:
        self.lines: list[bytes] = []
        current.gallery = self

    def add(self, value: Any) -> bool:
        """Show `value`, if it has a richer form than its `repr`."""
        try:
            fields = None if isinstance(value, type) else rich_form(value)
        except Exception as error:
            print(f"cannot display a {type(value).__name__}: {error!r}", file=sys.stderr)
            return False
        if fields:
            self.lines.append(json.dumps(fields).encode() + b"\n")
        return bool(fields)

    def add_figures(self) -> None:
        pyplot = sys.modules.get(PYPLOT)
        if pyplot is not None and hasattr(pyplot, "get_fignums"):
            for figure in [pyplot.figure(number) for number in pyplot.get_fignums()]:
                if figure.axes or figure.images or figure.texts:
                    self.add(figure)
            pyplot.close("all")

    def close(self) -> None:
        current.gallery = None
        self.add_figures()


def rich_form(value: Any) -> dict[str, Any] | None:
    pandas, figures = sys.modules.get("pandas"), sys.modules.get("matplotlib.figure")
    if pandas and isinstance(value, (pandas.DataFrame, pandas.Series)):
        return table(value.to_frame() if isinstance(value, pandas.Series) else value, pandas)
    if figures and isinstance(value, figures.Figure):
        png = io.BytesIO()
        value.savefig(png, format="png", bbox_inches="tight")
        if PYPLOT in sys.modules:
            sys.modules[PYPLOT].close(value)
        return image("image/png", png.getvalue())
    for method, mime in IMAGE_METHODS.items():
        data = ask(value, method)
        if isinstance(data, (bytes, str)):
            return image(mime, data.encode() if isinstance(data, str) else data)
    html = ask(value, "_repr_html_")
    return {"kind": "html", "text": text(html, sys.maxsize)} if isinstance(html, str) else None


def ask(value: Any, method: str) -> Any:
    """Look on the class, since a proxy or a mock has every attribute."""
    answer = getattr(value, method)() if hasattr(type(value), method) else None
    return answer[0] if isinstance(answer, tuple) else answer


def image(mime: str, data: bytes) -> dict[str, Any]:
    return {"kind": "image", "mime": mime, "data": base64.b64encode(data).decode()}


def text(value: object, limit: int = MAX_TEXT) -> str:
    return str(value)[:limit].encode("utf-8", "replace").decode()


def table(frame: Any, pandas: Any) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if pandas.api.types.is_scalar(value) and pandas.isna(value):
            return None
        if getattr(getattr(value, "dtype", None), "kind", "") in list("biuf") and not value.shape:
            value = value.item()
        if isinstance(value, int) and abs(value) < 1 << 63:
            return value
        return value if isinstance(value, float) and math.isfinite(value) else text(value)

    shown = frame.iloc[:MAX_ROWS, :MAX_COLUMNS]
    return {
        "kind": "table",
        "columns": [text(name) for name in shown.columns],
        "index": [plain(label) for label in shown.index],
        "rows": [[plain(it) for it in row] for row in shown.itertuples(index=False, name=None)],
        "total_rows": len(frame),
    }


def display(*values: Any) -> None:
    """Show each value in the cell's result, or else print it."""
    gallery = getattr(current, "gallery", None)
    for value in values:
        if not (gallery and gallery.add(value)):
            print(repr(value))


def take_over_show(pyplot: Any) -> None:
    original = pyplot.show

    def show(*args: Any, **kwargs: Any) -> None:
        gallery = getattr(current, "gallery", None)
        if gallery:
            gallery.add_figures()
        else:
            original(*args, **kwargs)

    pyplot.show = show


class PyplotWatcher:
    """Takes over `show` when pyplot is imported. A backend's name would reach subprocesses."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == PYPLOT else None
        if spec:
            load = spec.loader.exec_module

            def load_and_take_over(module: Any) -> None:
                load(module)
                take_over_show(module)

            spec.loader.exec_module = load_and_take_over
        return spec


builtins.__dict__.setdefault("display", display)
if PYPLOT in sys.modules:
    take_over_show(sys.modules[PYPLOT])
else:
    sys.meta_path.insert(0, PyplotWatcher())

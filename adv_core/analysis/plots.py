"""Plots in one style. Importing it is slow."""

import contextlib
import functools
import io
import itertools
import logging
import textwrap
import unicodedata
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text
from numpy.typing import ArrayLike

from adv_core.analysis.page import Image
from adv_core.display import say

# Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000")

_DOTS_PER_INCH = 150
_PIXELS_PER_INCH = 100

# It warns of each fallback font that has another weight.
logging.getLogger(font_manager.__name__).setLevel(logging.ERROR)


def line_plot(
    lines: Mapping[str, tuple[ArrayLike, ArrayLike]], x_label: str, y_label: str, **axes: Any
) -> Image:
    """A line for each name. `axes` are more of the axes' settings, such as `xscale`."""
    figure = Figure(figsize=(5.3, 3.4 + 0.2 * len(lines)), layout="constrained")
    plot = figure.subplots()
    styles = zip(itertools.cycle(COLOURS), itertools.cycle(("-", "--", "-.", ":")))
    handles = []
    for (x, y), (colour, dashes) in zip(lines.values(), styles, strict=False):
        marker = "." if np.size(x) < 30 else ""
        handles += plot.plot(x, y, color=colour, linestyle=dashes, marker=marker)
    plot.set(xlabel=x_label, ylabel=y_label, **axes)
    plot.grid(alpha=0.3)
    add_legend(figure, handles, list(lines), loc="outside lower center", frameon=False)
    return image_of(figure, f"{y_label}, against: {x_label}")


def add_legend(figure: Figure, handles: Sequence[Any], names: Sequence[str], **style: Any) -> None:
    """Names are the user's text: a label such as $5 to $10 is not a formula."""
    lines = ["\n".join(textwrap.wrap(name, 50, max_lines=2)) for name in names]
    for text in figure.legend(handles, lines, **style).get_texts():
        text.set_parse_math(False)


def image_of(figure: Figure, description: str) -> Image:
    """The figure, drawn. Characters that its font lacks come from other installed fonts."""
    png, texts = io.BytesIO(), figure.findobj(Text)
    families = _families_for("".join(text.get_text() for text in texts))
    for text in texts:
        text.set_fontfamily([*text.get_fontfamily(), *families])
    with warnings.catch_warnings():  # there would be one for each missing glyph
        warnings.filterwarnings("ignore", r"Glyph \d+ |Matplotlib currently does not support")
        figure.savefig(png, format="png", dpi=_DOTS_PER_INCH, metadata={"Software": None})
    return Image(png.getvalue(), description, round(figure.get_figwidth() * _PIXELS_PER_INCH))


def _families_for(text: str) -> list[str]:
    """The installed font families that matplotlib is to fall back on for a text."""
    missing = {c for c in text if unicodedata.category(c)[0] in "LNPS"}  # no spaces or marks
    families = []
    for font in sorted(font_manager.fontManager.ttflist, key=_preference):
        has_only_boxes = "LastResort" in font.name.replace(" ", "")
        if missing and not has_only_boxes:
            with contextlib.suppress(OSError, RuntimeError):  # removed since it was listed
                glyph_of = FT2Font(font.fname).get_char_index
                found = {c for c in missing if glyph_of(ord(c))}
                if found:
                    families.append(font.name)
                    missing -= found
    if missing:
        _warn_of_missing_font()
    return families


def _preference(font: font_manager.FontEntry) -> tuple:
    return font.style != "normal", font.weight != 400, font.name != "DejaVu Sans", font.name


@functools.cache  # so that it is said once
def _warn_of_missing_font() -> None:
    say(
        "Warning: no installed font has some of the labels' characters, so plots show boxes for "
        "them. Install a font for their script, such as one of the Noto fonts, and remove "
        f"matplotlib's list of fonts from {matplotlib.get_cachedir()}."
    )

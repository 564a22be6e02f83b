"""Labels in any script, on a machine with only matplotlib's fonts and one made here."""

import warnings
from pathlib import Path

import matplotlib
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

from adv_core.analysis import plots


@pytest.fixture
def fonts(monkeypatch):
    """matplotlib's list of fonts, at first with only its own."""
    manager = font_manager.fontManager
    own = [f for f in manager.ttflist if Path(f.fname).is_relative_to(matplotlib.get_data_path())]
    monkeypatch.setattr(manager, "ttflist", own)
    plots._warn_of_missing_font.cache_clear()
    return manager


def write_font(path, characters):
    """A font of medium weight, whose characters are triangles of different heights."""
    names, glyphs = [".notdef", *(f"uni{ord(c):04X}" for c in characters)], {}
    for index, name in enumerate(names, start=1):
        pen = TTGlyphPen(None)
        pen.moveTo((0, 0))
        pen.lineTo((400, 200 * index))
        pen.lineTo((800, 0))
        pen.closePath()
        glyphs[name] = pen.glyph()
    font = FontBuilder(1000)
    font.setupGlyphOrder(names)
    font.setupCharacterMap(dict(zip(map(ord, characters), names[1:], strict=True)))
    font.setupGlyf(glyphs)
    font.setupHorizontalMetrics(dict.fromkeys(names, (900, 0)))
    font.setupHorizontalHeader(ascent=800, descent=-200)
    font.setupNameTable({"familyName": path.stem, "styleName": "Medium"})
    font.setupOS2(usWeightClass=500)
    font.setupPost()
    font.save(path)
    return str(path)


def draw(label):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return plots.line_plot({label: ([0, 1], [0, 1])}, "x", "y")


def test_labels_are_drawn_with_the_fonts_that_have_them(fonts, tmp_path, capsys, caplog):
    for name, characters in {"Gone": "体", "Han": "体育", "Thai": "กข"}.items():
        fonts.addfont(write_font(tmp_path / f"{name}.ttf", characters))
    (tmp_path / "Gone.ttf").unlink()
    # Without their fonts, two characters of one script would be the same box.
    assert draw("a 体 ก") != draw("a 育 ก") != draw("a 育 ข")
    assert not capsys.readouterr().err
    assert not caplog.records


def test_a_missing_font_is_reported_once(fonts, capsys):
    assert draw("体育 खेल") == draw("育体 खेल")
    assert capsys.readouterr().err.count("no installed font") == 1


def test_labels_that_the_default_font_has_need_no_other(fonts):
    assert plots._families_for("Спорт, İzmir, ελληνικά") == ["DejaVu Sans"]

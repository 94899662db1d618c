import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from fdds.cli import add_settings, parser_for, settings_from
from fdds.config import KEYS, Config
from fdds.data.split import ArraySplit
from tests import tiny
from tools import cuts, reproduce, results_page
from tools.experiments import ROWS, TABLES, Row, Table


def test_the_results_page_is_made_from_the_committed_files():
    assert reproduce.PAGE.read_text(encoding="utf-8") == results_page.page(reproduce.RESULTS)


def test_every_rows_flags_are_valid_and_its_name_is_no_tables():
    add_settings(parser := parser_for("train", None), KEYS)
    for row in ROWS.values():
        Config(**settings_from(parser.parse_args(f"{row.flags} {row.short or ''}".split())))
        assert row.source_from in (None, *ROWS) and row.name not in TABLES


def test_a_row_runs_once_and_lands_on_the_page(tmp_path, monkeypatch, capsys):
    domains = {name: f"DATA/{name}" for name in tiny.write_domains(tmp_path)}
    row = Row("bars", " ".join(tiny.flags(tiny.QUICK | domains)), paper=12.5, short="--steps 1")
    heir = row._replace(name="heir", source_from="bars", paper_by_class=(("across", 1.5), ("down", 2.5)))
    for module in (reproduce, results_page):
        monkeypatch.setattr(module, "TABLES", {"all": Table("Bars", "", [row, heir, Row("left", "")], True)})
    monkeypatch.setattr(reproduce, "ROWS", {"bars": row, "heir": heir})
    monkeypatch.setattr(reproduce, "RESULTS", tmp_path / "results")
    monkeypatch.setattr(reproduce, "PAGE", tmp_path / "results.md")
    monkeypatch.setattr(
        sys, "argv", ["", "heir", "--jobs", "2", "--data", str(tmp_path), "--runs", str(tmp_path / "runs")]
    )
    reproduce.main()
    adapted = json.loads((tmp_path / "runs/bars-seed0/metrics.json").read_text())["adapted"]
    text = (tmp_path / "results.md").read_text()
    assert "| `bars` | 12.5 |" in text and "{source:.2f} / {target:.2f} | 1 |".format(**adapted) in text
    assert "| The paper, for `heir` | 1.5 | 2.5 |\n| `heir` | " in capsys.readouterr().out
    assert "Not run: `left`." in text
    assert str(tmp_path) not in (tmp_path / "results/bars-seed0.json").read_text()

    monkeypatch.setattr(reproduce, "train", pytest.fail)
    reproduce.main()
    assert "has a result" in capsys.readouterr().out


def test_cuts_have_their_shares_in_both_parts_and_their_limit_in_training_alone(tmp_path, monkeypatch):
    split = ArraySplit("blank", np.zeros((600, 4, 4, 1), np.uint8), np.arange(600) % 10, 10)
    monkeypatch.setitem(cuts.SETS, "USPS", SimpleNamespace(read=lambda *_: split))

    def counts(cut, part):
        folder = cuts.write_cut(f"USPS-{cut}", tmp_path, tmp_path) / part
        return [len(list(folder.glob(f"{digit}/*.png"))) for digit in range(10)]

    assert counts("lacking", "train") == counts("lacking", "test") == [0, 60, 0, 60, 60, 0, 0, 60, 60, 0]
    assert (sum(counts("fifty", "train")), sum(counts("fifty", "test"))) == (50, 600)

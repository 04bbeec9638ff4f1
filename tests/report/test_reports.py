"""Summaries, tables and figures of stored results."""

import numpy as np
import pytest
from scipy import stats

import jaxstruct as js
from tests.helpers import DATA
from tests.study.test_sweep import CONTROL, STUDY


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("study")
    js.sweep(STUDY, out, bounds=True, progress=False)
    return out


def test_summaries_against_scipy(folder):
    data, place = js.load_results(folder), {"env": "riverswim-4", "alpha": 2, "delta": 0.05}
    base, own = data["regret"].sel(place).values[:2, :, -1].astype(float)
    row = js.summarize(data).loc["riverswim-4", CONTROL, 2, 0.05]
    expected = [own.mean(), stats.sem(own), np.median(own), np.percentile(own, 95)]
    np.testing.assert_allclose(row[["mean", "se", "median", "p95"]], expected)
    assert row["share_below_baseline"] == (own < base).mean()
    resampled = np.random.default_rng(0).integers(30, size=(2000, 30))
    for prefix, values in (("", own), ("difference_", own - base)):
        interval = np.quantile(values[resampled].mean(1), [0.025, 0.975])
        np.testing.assert_allclose(row[[f"{prefix}low", f"{prefix}high"]], interval)


def test_report_and_plot_keep_labels_as_text(folder, cli, refusal, tmp_path):
    chosen = ["--select", "alpha=2", "--select", "delta=0.05"]
    mean = js.load_results(folder)["regret"][0, 0, 0, 1, :, -1].mean().item()
    markdown = cli("report", folder, *chosen, "--columns", "env").out
    assert f" {mean:,.0f} / " in markdown
    assert r"| \_\$\\\\bad\|50% " in markdown
    latex = cli("report", folder, *chosen, "--format", "latex", "--baseline", "optimal").out
    assert r"\_\$\textbackslash{}\textbackslash{}bad\textbar{}50\%" in latex
    assert "minus optimal" in latex
    assert cli("report", folder, "--format", "csv").out == (folder / "summary.csv").read_text()
    cli("plot", folder, *chosen[:2], "--against", "delta", "--out", tmp_path / "a.pdf")
    assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")
    assert "unknown delta '0.3'" in refusal("plot", folder, "--select", "delta=0.3")
    assert "did you mean pseudo_regret" in refusal("report", folder, "--measure", "psuedo_regret")
    assert "must be a file that ends" in refusal("plot", folder, "--out", folder / "results.nc")


@pytest.mark.parametrize("name", ["regret", "colme", "sweep"])
def test_format_1_is_reported_and_plotted(cli, tmp_path, name):
    file = DATA / f"{name}-format-1.nc"
    data = js.load_results(file)
    first = (
        data["error" if name == "colme" else "regret"].isel(time=-1).median("run").values.flat[0]
    )
    assert any(f" {first:{form}} |" in cli("report", file).out for form in (".3g", ",.0f"))
    cli("plot", file, "--out", tmp_path / "figure.svg")
    assert "<svg" in (tmp_path / "figure.svg").read_text("utf-8")

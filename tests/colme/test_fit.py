import json

import numpy as np
import pandas
import pytest

import jaxstruct as js
from jaxstruct import colme
from tests.oracles import many_means


def ragged(rng, means, most=30):
    table = rng.normal(means, 1, (most, len(means)))
    table[np.arange(most)[:, None] >= rng.integers(3, most, len(means))] = np.nan
    return pandas.DataFrame(table, columns=[f"r{i:02}" for i in range(len(means))])


RNG = np.random.default_rng(0)
WIDE = ragged(RNG, RNG.choice([0, 0.5, 3], 40))
LONG = WIDE.melt(var_name="route", value_name="delay")


@pytest.mark.parametrize(
    ("method", "sizes"), [("james-stein", [1]), ("mixture", [1, 2, 3, 4, 6, 8])]
)
def test_shrinkage_against_numpy(method, sizes):
    fitted = colme.fit(LONG, agent="route", value="delay", method=method)
    assert list(fitted) == ["estimate", "low", "high", "local_mean", "samples"]
    np.testing.assert_allclose(
        fitted["estimate"], many_means.shrunk(WIDE.to_numpy(), sizes), atol=1e-8
    )
    np.testing.assert_allclose(fitted[["local_mean", "samples"]], WIDE.agg(["mean", "count"]).T)
    assert fitted.index.name == "route"


@pytest.mark.parametrize("method", ["mixture", "soft"])
def test_order_shift_and_scale_change_nothing(method):
    def fit(table, *columns):
        return colme.fit(table, *columns, method=method, check=False).iloc[:, :4].to_numpy()

    plain = fit(LONG, "route", "delay")
    np.testing.assert_allclose(fit(WIDE.iloc[:, ::-1]), plain, atol=1e-12)
    np.testing.assert_allclose((fit(1e7 + WIDE / 100) - 1e7) * 100, plain, atol=1e-4)


def test_degenerate_tables():
    table = WIDE.assign(r00=np.nan, r01=WIDE["r01"] + 1e9)
    fitted = colme.fit(table, check=False)
    assert fitted.loc["r01", "estimate"] == pytest.approx(table["r01"].mean(), abs=0.5)
    np.testing.assert_allclose(fitted["estimate"][2:], WIDE.mean()[2:], atol=2)
    assert fitted.loc["r00", "estimate"] == pytest.approx(table.mean().mean(), rel=0.01)
    assert fitted.loc["r00", "samples"] == 0
    exact = colme.fit(0 * WIDE + np.arange(40) % 3)
    np.testing.assert_allclose(
        exact[["estimate", "low", "high"]].T, [np.arange(40) % 3] * 3, atol=1e-9
    )
    alone = colme.fit(WIDE[["r00"]], method="james-stein").iloc[0]
    assert alone["low"] < alone["estimate"] == pytest.approx(alone["local_mean"])


def test_sigma_by_agent_and_the_local_interval():
    sigma = pandas.Series(np.linspace(0.9, 1.1, 40), WIDE.columns)
    fitted = colme.fit(WIDE, method="local", sigma=sigma[::-1])
    np.testing.assert_allclose(fitted["high"] - WIDE.mean(), 1.959964 * sigma / WIDE.count() ** 0.5)


def test_held_out_samples_tell_who_wins():
    with pytest.warns(RuntimeWarning, match="restricted loses") as caught:
        errors = colme.validate(WIDE, methods=["mixture", "restricted"])
    assert len(caught) == 1
    assert errors.loc["mixture", "difference"] < 0 < errors.loc["restricted", "low"]
    assert errors["messages"].tolist() == [0, 39, WIDE.count().max()]
    shuffled = colme.fit(LONG.sample(frac=1, random_state=0), "route", "delay")
    assert shuffled.attrs["held_out"]["error"] == pytest.approx(errors.loc["mixture", "error"])


@pytest.mark.slow
@pytest.mark.parametrize("spread", [0, 0.3, 3])
def test_the_intervals_cover(spread):
    rng, covered, rows = np.random.default_rng(1), [], []
    means = rng.normal(0, spread, 40)
    for _ in range(80):
        fitted = colme.fit(ragged(rng, means))
        covered.append((fitted["low"] <= means) & (means <= fitted["high"]))
        rows.append(fitted.attrs["held_out"])
    assert np.mean(covered) > 0.93
    rows = pandas.DataFrame(rows)
    usual = rows["difference"].mean()
    assert ((rows["low"] <= usual) & (usual <= rows["high"])).mean() > 0.85


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        ({}, {"value": "dely"}, "did you mean delay"),
        ({}, {"value": None}, "both agent and value"),
        ({"delay": "late"}, {}, "'late' in row 0 of 'delay' is not a number"),
        ({"delay": np.inf}, {}, "is not a number"),
        ({"delay": np.nan}, {}, "no sample"),
        ({"route": None}, {}, "row 0 has no route"),
        ({}, {"method": "oracle"}, "true means"),
        ({}, {"delta": 0.1}, "delta is not an option of mixture"),
        ({}, {"sigma": {"r00": 1}}, "no value for the agent 'r01'"),
        ({}, {"sigma": [1] * 40}, "dictionary or a Series"),
    ],
)
def test_bad_tables_name_the_cause(change, options, cause):
    with pytest.raises(ValueError, match=cause):
        colme.fit(LONG.assign(**change), **{"agent": "route", "value": "delay"} | options)


def test_the_command_reads_either_form_with_gaps(cli, tmp_path):
    LONG.to_csv(tmp_path / "long.csv", na_rep="NA")
    WIDE.iloc[:, ::-1].to_csv(tmp_path / "wide.csv", index=False)
    expected = colme.fit(WIDE)
    for name, *flags in (["long.csv", "--agent", "Route", "--value", "delay"], ["wide.csv"]):
        words = ["colme", "--data", tmp_path / name, *flags]
        found = json.loads(cli(*words, "--json").out)
        table = pandas.DataFrame(found["variants"]["mixture"]).T.sort_index()
        for column in ("estimate", "low", "high"):
            np.testing.assert_allclose(table[column].astype(float), expected[column])
    assert "held-out samples" in cli(*words, "--out", tmp_path / "out").out
    stored = js.load_results(tmp_path / "out")
    assert stored["held_out_error"].item() == pytest.approx(expected.attrs["held_out"]["error"])


def test_the_plot_shows_each_estimate():
    fitted = colme.fit(WIDE)
    points = colme.plot(fitted).axes[0].lines[1].get_xydata()
    np.testing.assert_array_equal(
        points, fitted.sort_values("local_mean")[["local_mean", "estimate"]]
    )

"""Awkward numbers do not spoil a fit, and copies of rows do not flatter its score."""

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor

import rustingbrain as rb


def fit(table, **options):
    return rb.fit_table(table, "y", progress=False, **options)


def near_fifty(n, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(50, 10, (n, 2)), columns=["a", "b"])
    return table.assign(y=3 * table["a"] + table["b"] + rng.normal(size=n))


@pytest.mark.filterwarnings("ignore:.*far outside")
def test_inputs_that_span_orders_of_magnitude():
    rng = np.random.default_rng(0)
    logs = rng.normal([10, 5, 9], [2.5, 2.5, 1], (4000, 3))
    x = pd.DataFrame(np.exp(logs), columns=["population", "area", "income"])
    table = x.assign(y=logs @ [1, -1, 2] + rng.normal(0, 2, len(x)))
    boosting = HistGradientBoostingRegressor(random_state=0).fit(x[:1600], table["y"][:1600])
    assert fit(table[:2000]).evaluate(table[2000:])["r2"] >= boosting.score(x[2000:], table["y"][2000:])


@pytest.mark.parametrize(("column", "value", "n_cells"), [("a", 999999, 1), ("a", -9999, 10), ("y", 999999, 3)])
def test_wild_cells_hardly_move_the_score(column, value, n_cells):
    table = near_fifty(2000, 0)
    table.loc[: n_cells - 1, column] = value
    model = fit(table)
    assert model.evaluate(near_fifty(500, 1))["r2"] > 0.99
    assert f'Row 0: column "{column}" has "{value}.0"' in model.report["notes"][0]
    assert column == "y" or model.report["metrics"]["r2"] > 0.98


def test_a_common_stand_in_for_no_value_spoils_no_other_row():
    table = near_fifty(2000, 0)
    table.loc[:99, "a"] = 999999
    assert fit(table).evaluate(near_fifty(500, 1))["r2"] > 0.98


def test_a_heavy_tail_is_not_wild():
    sizes = np.random.default_rng(0).lognormal(0, 2.5, (2000, 6))
    assert fit(pd.DataFrame(sizes, columns=[*"abcde", "y"]), epochs=1).report["notes"] == []


@pytest.mark.parametrize("kind", ["numbers", "one number", "categories", "numbered"])
def test_copies_stay_on_one_side(kind):
    rng = np.random.default_rng(0)
    cells = rng.choice(list("pqrst"), (60, 8)) if kind == "categories" else rng.normal(size=(60, 8))
    rows = pd.DataFrame(cells[:, : 1 if kind == "one number" else 8]).add_prefix("x").assign(y=rng.integers(2, size=60))
    table = pd.concat([rows] * 8, ignore_index=True)
    if kind == "numbered":
        table["id"] = range(len(table))
    reports = [fit(table, seed=seed, epochs=40).report for seed in range(4)]
    assert all((np.array(report["metrics"]["confusion_matrix"]) % 8 == 0).all() for report in reports)
    assert np.mean([report["metrics"]["accuracy"] for report in reports]) < 0.65
    assert reports[0]["rows"]["test"] == 12 * 8 and reports[0]["notes"][0].startswith("420 row(s) repeat")


def test_rows_that_are_equal_by_chance_are_split_one_by_one():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"deck": rng.choice(list("abcde"), 1000), "adult": rng.integers(2, size=1000)})
    report = fit(table.assign(y=table["deck"].isin(["a", "d"]) == table["adult"]), epochs=20).report
    assert (report["notes"], report["rows"]["test"], report["metrics"]["accuracy"]) == ([], 200, 1)


def test_a_class_seen_only_among_copies_is_trained_on():
    table = pd.concat([near_fifty(40, 0).assign(y=["p", "q"] * 20)] * 2, ignore_index=True)
    table.loc[70:, "y"] = list("abcdefghij")
    assert len(fit(table, epochs=1).classes) == 12

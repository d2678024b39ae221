import io
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file, save_file

import rustingbrain as rb
from rustingbrain.models.network import TINY_PARAMETERS
from rustingbrain.tables import fit as table_fit
from rustingbrain.tables.holdout import split_rows
from rustingbrain.tables.roles import CATEGORY_INPUTS, Target
from tests import test_cli


def flats(n=300):
    """Sorted by kind, as real files often are."""
    rng = np.random.default_rng(0)
    area, city = rng.uniform(20, 120, n).round(1), rng.choice(["Oslo", "Rome", "Lima"], n)
    day = pd.Timestamp("2022-01-01") + pd.to_timedelta(rng.integers(0, 700, n), "D")
    rent = 5000 + 30 * area + 2000 * (city == "Oslo") + 3 * (day - day.min()).days
    frame = pd.DataFrame(dict(area=area, city=city, day=day, rent=rent, kind=np.where(area > 70, "large", "small")))
    return frame.sort_values("kind", kind="stable", ignore_index=True)


FLATS = flats()


def quick(table, target="kind", out=None, **options):
    return rb.fit_table(table, target, out, **dict(epochs=2, progress=False) | options)


@pytest.fixture(scope="module")
def classifier():
    return rb.fit_table(FLATS, "kind", drop=["rent"], epochs=60, progress=False)


@pytest.fixture(scope="module")
def regressor():
    return rb.fit_table(FLATS, "rent", drop="kind", epochs=60, progress=False)


def test_classes_come_back_as_the_users_labels(classifier):
    report, new = classifier.report, FLATS.drop(columns="kind").set_axis([7] * len(FLATS))
    assert report["metrics"]["accuracy"] > 0.9 > 0.6 > report["baseline"]["accuracy"]
    assert np.sum(report["metrics"]["confusion_matrix"], axis=1).tolist() == pytest.approx(
        (FLATS["kind"].value_counts().sort_index() * 0.2).tolist(), abs=1
    )
    result = classifier.predict(new)
    pd.testing.assert_frame_equal(result.iloc[:, :4], new)
    assert list(result.columns[4:]) == ["prediction", "probability_large", "probability_small"]
    assert ((result["probability_large"] > 0.5) == (result["prediction"] == "large")).all()
    assert classifier.evaluate(FLATS)["accuracy"] == np.mean(result["prediction"].to_numpy() == FLATS["kind"])
    assert classifier.network.n_parameters <= TINY_PARAMETERS


def test_numbers_come_back_in_the_users_unit(regressor):
    assert regressor.classes is None and regressor.report["metrics"]["r2"] > 0.97
    error = abs(regressor.predict(FLATS)["prediction"] - FLATS["rent"]).mean()
    assert regressor.evaluate(FLATS)["mae"] == pytest.approx(error) and error < 200


def test_one_folder_holds_everything(classifier, regressor, tmp_path):
    for model in (classifier, regressor):
        model.save(tmp_path / "m")
        loaded = rb.load(tmp_path / "m")
        assert sorted(path.name for path in (tmp_path / "m").iterdir()) == ["config.json", "model.safetensors"]
        assert (loaded.report, loaded.classes) == (model.report, model.classes)
        assert loaded.network.history.losses == model.network.history.losses
        assert loaded.network.history.val_losses == model.network.history.val_losses
        pd.testing.assert_frame_equal(loaded.predict(FLATS), model.predict(FLATS))


@pytest.mark.parametrize("damage", [list.pop, lambda c: c[0].pop("mean"), lambda c: c[0].update(scale=0)])
def test_damaged_preprocessing_is_refused(regressor, tmp_path, damage):
    regressor.save(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    damage(config["rustingbrain"]["table"]["inputs"])
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"config\.json"):
        rb.load(tmp_path)


@pytest.mark.parametrize("classes", [0, None, "ab", ["a"], ["a", "a"], [[], []], {"a": 0, "b": 1}])
def test_damaged_classes_are_refused(classifier, regressor, tmp_path, classes):
    for model in (classifier,) if classes is None else (classifier, regressor):
        replace(model, report=model.report | {"classes": classes}).save(tmp_path)
        with pytest.raises(ValueError, match=r"config\.json is damaged.*report\.classes"):
            rb.load(tmp_path)


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
def test_damaged_weights_are_refused(regressor, tmp_path, value):
    regressor.save(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    weights["layers.1.weight"][0] = value
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="is damaged"):
        rb.load(tmp_path).predict(FLATS)


def test_amounts_per_day_are_numbers():
    table = FLATS.assign(sales_per_day=np.linspace(19_000, 70_000, len(FLATS)).round())
    assert quick(table).report["columns"]["sales_per_day"]["kind"] == "number"
    assert quick(table, "sales_per_day").report["task"] == "regression"


def test_ticket_numbers_among_codes_need_no_flag():
    tickets = [f"PC {17000 + i * 7}" if i % 4 == 0 else str(340000 + i * 13) for i in range(len(FLATS))]
    assert quick(FLATS.assign(Ticket=tickets)).report["dropped_columns"] == {"Ticket": "an identifier or free text"}


def test_a_last_row_named_sum_gets_its_prediction(tmp_path):
    model = quick(FLATS[["area", "rent"]], "rent")
    FLATS[["area"]][:4].assign(note=["a", "b", "c", "sum"]).to_csv(tmp_path / "t.csv", index=False)
    assert model.predict(tmp_path / "t.csv")["note"].tolist() == ["a", "b", "c", "sum"]


@pytest.mark.parametrize(
    ("cells", "options", "cell", "meant"),
    [
        (["01/02/2024", "03/04/2024", "11/12/2024"], {"date_order": "dmy"}, "05/06/2024", "2024-06-05"),
        (["01/02/2024", "03/04/2024", "11/12/2024"], {"date_order": "mdy"}, "05/06/2024", "2024-05-06"),
        (["01/02/2024", "03/04/2024", "31/12/2024"], {}, "05/06/2024", "2024-06-05"),
        (["01/02/2024", "03/04/2024", "31/12/2024"], {}, "05/16/2024", "2024-05-16"),
        ([f"06/15/{year % 100:02}" for year in range(1940, 2001)], {}, "06/01/50", "1950-06-01"),
        (["1.200", "3.400", "5.600"], {"decimal": "comma"}, "2.500", 2500),
        (['"1,200.5"', '"3,400"', '"5,600"'], {}, '"2,500"', 2500),
    ],
)
def test_what_fit_settled_holds_at_predict(tmp_path, cells, options, cell, meant):
    (tmp_path / "old.csv").write_text("a,y\n" + "".join(f"{a},{i % 5 * 20}\n" for i, a in enumerate(cells * 5)))
    (tmp_path / "new.csv").write_text(f"a,y\n{cell},1\n")
    quick(tmp_path / "old.csv", "y", tmp_path / "m", task="regression", test_fraction=0, **options)
    model = rb.load(tmp_path / "m")
    np.testing.assert_equal(model.arrays(tmp_path / "new.csv"), model.arrays(pd.DataFrame({"a": [meant], "y": 1})))


def test_held_out_rows_reach_neither_the_scaler_nor_the_weights():
    rows = split_rows(Target(FLATS["rent"].to_numpy()), np.arange(len(FLATS)), 0.2, seed=0)
    changed = FLATS.copy()
    changed.loc[rows.test, ["area", "city", "rent"]] = [1e6, "Bern", -1.5]
    first, second = quick(FLATS, "rent"), quick(changed, "rent")
    assert (first.inputs, first.target) == (second.inputs, second.target)
    assert first.inputs[0].mean == pytest.approx(FLATS["area"][rows.train].mean())
    np.testing.assert_equal(first.network.state_dict(), second.network.state_dict())
    assert first.report["metrics"] != second.report["metrics"]


def test_every_format_and_column_order_gives_the_same_model(tmp_path):
    FLATS.to_csv(tmp_path / "a.csv", index=False)
    FLATS.iloc[:, ::-1].rename(columns=str.upper).to_csv(
        tmp_path / "b.csv", sep=";", decimal=",", date_format="%d.%m.%Y", index=False
    )
    FLATS.set_index("city").to_parquet(tmp_path / "c.parquet")
    FLATS.to_excel(tmp_path / "d.xlsx", index=False)
    model = quick(FLATS)
    expected = model.predict(FLATS)["probability_large"]
    typed = FLATS.convert_dtypes().astype({"city": "category"}).assign(day=FLATS["day"].dt.tz_localize("Asia/Tokyo"))
    for table in [*tmp_path.iterdir(), typed, FLATS.astype(object)]:
        assert quick(table).network.history.losses == pytest.approx(model.network.history.losses, rel=1e-5)
        np.testing.assert_allclose(model.predict(table)["probability_large"], expected, atol=1e-5)
    assert model.predict(tmp_path / "b.csv")["AREA"].tolist() == FLATS["area"].tolist()


def test_the_report_says_how_each_column_was_read():
    n = len(FLATS)
    table = FLATS.assign(
        line=range(n), UserId=np.arange(n) * 7919 % 1000, note=[f"flat {i}" for i in range(n)], same=1, nothing=None
    ).assign(year=range(1700, 1700 + n), rooms=np.arange(n) % 3, shop_id=np.arange(n) % 4)
    table.loc[[3, 5], "kind"], table.loc[10:30, "area"] = None, np.nan
    report = quick(table, categorical=["Rooms"], drop=["rent"]).report
    kinds = dict(area="number", city="category", day="date", year="number", rooms="category", shop_id="category")
    assert {name: column["kind"] for name, column in report["columns"].items()} == kinds
    assert report["dropped_columns"].keys() == {"rent", "line", "UserId", "note", "same", "nothing"}
    assert report["dropped_rows"] == {"without_target": 2, "first": ["row 3", "row 5"]}
    assert (report["columns"]["area"]["empty"], report["columns"]["rooms"]["categories"]) == (21, [0, 1, 2])
    assert quick(table, numeric=["line"]).report["columns"]["line"]["kind"] == "number"


@pytest.mark.parametrize(
    ("values", "task", "classes"),
    [
        ([True, False], None, [False, True]),
        ([10, 2, np.nan], None, [2, 10]),
        (["1", "2"], None, ["1", "2"]),
        (["1st", "2nd"], None, ["1st", "2nd"]),
        ([1, 2, 3], "regression", None),
        ([0.5, 1.5, 2.5], None, None),
        ([0.5, 1.5, 2.5], "classification", [0.5, 1.5, 2.5]),
        (range(15), None, None),
    ],
)
def test_the_task_follows_from_the_target(values, task, classes):
    model = quick(FLATS.assign(y=np.resize(values, len(FLATS))), "y", task=task)
    assert repr(model.classes) == repr(classes)
    assert classes is None or set(model.predict(FLATS)["prediction"]) <= set(classes)


def test_very_many_categories_stay_small():
    table = pd.DataFrame({"shop": [f"shop {i % 3000}" for i in range(9000)], "y": np.arange(9000) % 2})
    model = quick(table, "y", epochs=1)
    assert model.network.config.sizes[0] == CATEGORY_INPUTS + 1 and model.network.n_parameters <= TINY_PARAMETERS


def test_numbers_that_are_codes_and_pandas_categories():
    code = np.arange(400) % 8
    table = pd.DataFrame({"code": code, "y": np.array([3, -1, 4, 1.5, -5, 9, 2, 6])[code]})
    model = quick(table, "y", epochs=20)
    assert model.inputs[0].levels == list(range(8)) and model.report["metrics"]["r2"] > 0.98
    assert quick(table.astype("category"), "y").report["columns"]["code"]["categories"] == list(range(8))


def test_a_table_too_small_to_hold_rows_out():
    xor = pd.DataFrame({"a": [0, 0, 1, 1], "b": [0, 1, 0, 1], "y": [0, 1, 1, 0]})
    model = rb.fit_table(xor, "y", test_fraction=0, progress=False)
    assert model.predict(xor)["prediction"].tolist() == [0, 1, 1, 0] and model.report["metrics"] is None


def test_doubtful_rows_predict_with_a_warning(regressor):
    new = pd.DataFrame({"area": 50.0, "city": ["Rome", "Bern", "Oslo"], "day": "2023-01-01"})
    with pytest.warns(UserWarning, match='row 1: column "city" has "Bern", not seen'):
        rome, bern, oslo = regressor.predict(new)["prediction"]
    assert rome < bern < oslo
    for area, message in [(np.nan, "is empty here"), (1e60, "far outside")]:
        with pytest.warns(UserWarning, match=message):
            assert np.isfinite(regressor.predict(new[:1].assign(area=area))["prediction"][0])


def test_an_existing_prediction_column_is_kept(classifier):
    first = classifier.predict(FLATS).assign(prediction="mine")
    with pytest.warns(UserWarning, match="end in _2"):
        second = classifier.predict(first)
    pd.testing.assert_frame_equal(second[first.columns], first)
    assert second["probability_large_2"].tolist() == first["probability_large"].tolist()


def test_bad_tables_at_prediction(classifier):
    for table, message in [
        (FLATS.rename(columns={"area": "areas"}), 'no column "area", which the model needs. Did you mean "areas"'),
        (pd.concat([FLATS, FLATS["area"]], axis=1), '2 columns named "area"'),
        (FLATS.assign(area="500 sqft"), "fitted on numbers without a unit"),
        (FLATS.assign(day=5), "holds dates"),
        (FLATS.assign(kind="huge"), "the model's classes are"),
        (FLATS[:0], "empty"),
        (FLATS.to_numpy(), "DataFrame or the path"),
    ]:
        with pytest.raises(ValueError, match=message):
            classifier.evaluate(table)


def test_a_diverged_fit_saves_nothing(monkeypatch, tmp_path):
    monkeypatch.setattr(table_fit, "OPTIMIZER", rb.SGD(lr=1e6))
    with pytest.raises(ValueError, match="diverged"):
        quick(FLATS, "rent", tmp_path / "m")
    assert not list(tmp_path.iterdir())


def test_the_commands(run, tmp_path):
    table = FLATS.assign(code="007", area=FLATS["area"].map("{:.2f}".format))
    table.assign(kind=table["kind"].replace("large", "=big\x1b[2J")).to_csv("flats.csv", index=False)
    printed = run("fit", "flats.csv", "--target", "kind", "--out", "m", "--epochs", 3, "--hidden", "8,4").out
    assert all(word in printed for word in ("3 categories: Lima, Oslo, Rome", "dates from 2022-", "-8-4-2", "baseline"))
    table.loc[0, "city"] = "@Bern\x1b"
    table.to_csv("new.csv", index=False)
    predicted = run("predict", "m", "new.csv")
    assert "\x1b" not in printed + predicted.out + predicted.err
    assert predicted.err.startswith('Warning: new.csv, line 2: column "city"')
    result = pd.read_csv(io.StringIO(predicted.out), dtype=str)
    assert result["city"][0] == "'@Bern\\x1b" and set(result["prediction"]) <= {"'=big\\x1b[2J", "small"}
    assert result[["area", "code"]].to_numpy().tolist() == table[["area", "code"]].to_numpy().tolist()

    assert "--overwrite" in run("fit", "flats.csv", "--target", "rent", "--out", "m", code=1).err
    printed = run("fit", "flats.csv", "--target", "rent", "--out", "m", "--epochs", 1, "--overwrite", "--json").out
    assert json.loads(printed) == {"out": "m"} | rb.load("m").report
    rb.Network([2, 1]).save("plain")
    assert "holds a Network" in run("predict", "plain", "new.csv", code=1).err


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        (None, [], "does not exist"),
        ("", [], "is empty"),
        ("a,kind\n", [], "is empty"),
        ("a,kinds\n1,x\n2,y\n", [], 'Did you mean "kinds"'),
        ("a,kind\n1,x\n2,X\n", [], "single class"),
        ("a,kind\n1,\n2,\n", [], "empty in every row"),
        ("a,kind\n1,2024-01-01\n2,2024-01-02\n", [], "holds dates"),
        ("kind\nx\ny\n", [], "no column to predict from"),
        ("a,a,kind\n1,2,x\n2,3,y\n", [], '2 columns named "a"'),
        ("a,kind\n" + "".join(f"1,c{i}\n" for i in range(30)), [], "too many for classes"),
        ("a,kind\n1,x\n2,y\n", ["--task", "regression"], 'line 2: column "kind"'),
        ("a,kind\n1,x\n2,y\n", ["--drop", "b"], 'no column "b"'),
        ("a,kind\n1,x\n2,y\n", ["--drop", "kind"], "is the target"),
        ("a,kind\n1,x\n2,y\n", ["--hidden", "wide"], "--hidden"),
        ("a,kind\n1,x\n2,y\n", ["--test-fraction", "20"], "test_fraction"),
        ("a,kind\n1,x\n2,y\n", ["--sheet", "one"], "--sheet"),
    ],
)
def test_bad_input_gets_one_line_and_touches_nothing(run, classifier, tmp_path, content, options, words):
    classifier.save("m")
    if content is not None:
        (tmp_path / "bad.csv").write_text(content)
    before = test_cli.files(tmp_path)
    printed = run("fit", "bad.csv", "--target", "kind", "--out", "m", "--overwrite", *options, code=1)
    assert (printed.out, printed.err.count("\n")) == ("", 1) and words in printed.err
    assert test_cli.files(tmp_path) == before


def test_without_pandas_the_error_gives_the_install_line(classifier, tmp_path):
    classifier.save(tmp_path / "m")
    script = "import sys; sys.modules['pandas'] = None; from rustingbrain.cli import main; main()"
    for command in (["fit", "a.csv", "--target", "y", "--out", "n"], ["predict", "m", "a.csv"]):
        error = subprocess.run([sys.executable, "-c", script, *command], capture_output=True, text=True, cwd=tmp_path)
        assert error.stderr.startswith("Error: Tables need pandas") and "[tables]" in error.stderr

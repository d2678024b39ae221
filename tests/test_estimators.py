import numpy as np
import pytest
from sklearn.datasets import load_diabetes, load_wine
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import rustingbrain as rb


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["NetworkClassifier", "NetworkRegressor"])
def test_scikit_learns_own_checks(name):
    results = check_estimator(getattr(rb, name)(), on_fail=None)
    assert len(results) > 50
    assert [(each["check_name"], each["exception"]) for each in results if each["status"] == "failed"] == []


def test_grid_search_over_a_pipeline_with_text_labels():
    x, y = load_wine(return_X_y=True)
    labels = np.array(["barolo", "grignolino", "barbera"])[y]
    pipeline = make_pipeline(StandardScaler(), rb.NetworkClassifier(epochs=40, random_state=0))
    search = GridSearchCV(pipeline, {"networkclassifier__lr": [1e-7, 3e-3]}, cv=3).fit(x, labels)
    assert search.best_params_ == {"networkclassifier__lr": 3e-3} and search.best_score_ > 0.93


def test_the_regressor_predicts_in_the_targets_units():
    pipeline = make_pipeline(StandardScaler(), rb.NetworkRegressor(patience=10, random_state=0))
    assert cross_val_score(pipeline, *load_diabetes(return_X_y=True), cv=3).mean() > 0.4

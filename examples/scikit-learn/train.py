"""The most accurate forest for scikit-learn's handwritten digits that answers within two milliseconds."""

import time

from sklearn.datasets import load_digits
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier
from sklearn.model_selection import train_test_split

FORESTS = {"random_forest": RandomForestClassifier, "extra_trees": ExtraTreesClassifier}
TIMINGS = 20

# A worker runs this once, and every trial finds the data loaded.
IMAGES, DIGITS = load_digits(return_X_y=True)


def objective(params, seed):
    """Train one forest. The seed draws the split too, so a champion has to win on splits that did not pick it."""
    train_images, test_images, train_digits, test_digits = train_test_split(IMAGES, DIGITS, random_state=seed)
    forest = FORESTS[params["forest"]](
        n_estimators=params["trees"],
        max_depth=params["depth"],
        max_features=params["features"],
        random_state=seed,
    )
    forest.fit(train_images, train_digits)
    return {
        "accuracy": forest.score(test_images, test_digits),
        "latency_ms": milliseconds_to_predict(forest, test_images[:1]),
        "nodes": sum(tree.tree_.node_count for tree in forest.estimators_),
    }


def milliseconds_to_predict(forest, images):
    """Count CPU time, since other trials and programs share the machine."""
    began = time.process_time()
    for _ in range(TIMINGS):
        forest.predict(images)
    return 1000 * (time.process_time() - began) / TIMINGS

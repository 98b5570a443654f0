import pytest

from nightloop.runs.code.tree import Tree
from nightloop.tasks.command.inventory import take_inventory
from nightloop.tasks.command.isolation.choice import VARIABLE, why_no_overlay


@pytest.fixture(scope="session")
def overlay_obstacle(tmp_path_factory):
    root = tmp_path_factory.mktemp("probe")
    tree = Tree(root, root / "runs", home=root)
    return why_no_overlay(tree, take_inventory(tree), (), tree.storage)


@pytest.fixture
def overlay(monkeypatch, overlay_obstacle):
    if overlay_obstacle:
        pytest.skip(f"this machine has no overlay: {overlay_obstacle}")
    monkeypatch.setenv(VARIABLE, "overlay")


@pytest.fixture
def copies(monkeypatch):
    monkeypatch.setenv(VARIABLE, "copies")


@pytest.fixture(params=["overlay", "copies"])
def way(request):
    """Runs a test once for each way of isolating a trial."""
    request.getfixturevalue(request.param)
    return request.param

from hypothesis import given
from hypothesis import strategies as st

from nightloop.runs.mirror.order import order_labels


def assert_sorts(items, labels):
    assert sorted(items, key=labels.__getitem__) == items
    assert len(set(labels.values())) == len(items)


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=40))
def test_adding_or_moving_one_item_changes_one_label_at_most(moves):
    items, labels = [], {}
    for item, place in moves:
        items = [other for other in items if other != str(item)]
        items.insert(place, str(item))
        earlier, labels = labels, order_labels(items, labels)
        assert_sorts(items, labels)
        assert len(labels.items() - earlier.items()) <= 1


def test_a_gap_that_is_used_up_is_made_anew():
    items, labels = ["champion"], {"champion": "edited by hand"}
    for number in range(200):
        items.insert(1, str(number))
        labels = order_labels(items, labels)
        assert_sorts(items, labels)

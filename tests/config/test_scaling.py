import math

from hypothesis import given
from hypothesis import strategies as st

from nightloop.config.budget import Budget
from nightloop.config.defaults import FOR_CPU
from nightloop.config.recipe import Recipe
from nightloop.config.scaling import scaled_recipe

TOKENS = st.integers(1, 10**12)
DECAYS = st.sampled_from([0, 0.0123, 3])
RECIPES = st.builds(
    Recipe, batch=st.integers(1, 64), weight_decay=DECAYS, table_decay=DECAYS, dropout=st.sampled_from([0, 0.3, 0.9])
)


def scaled(recipe, found_tokens, tokens, text=math.inf):
    return scaled_recipe(
        recipe, found_tokens=found_tokens, tokens=tokens, context=511, training_tokens=text, most_step_tokens=8192
    )


def test_on_fresh_text_sixteen_times_the_budget_changes_the_batch_and_the_rates_alone():
    own = Recipe(batch=2, lr=0.01, embedding_lr=0.02, weight_decay=0.0123, growth=0.5, momentum=0.77)
    assert scaled(own, 1e5, 16e5) == own.model_copy(update={"batch": 8, "lr": 0.014, "embedding_lr": 0.028})
    assert scaled(own, 1e5, 1e12).batch == 16


def test_many_passes_bring_the_regularisers_and_keep_what_a_search_learned_about_them():
    usual = Recipe.from_params(FOR_CPU.fitted(Budget(tokens=240_000), 511, 30_000).recipe)
    bare = scaled(Recipe(batch=2), 30_000, 240_000, text=30_000)
    assert bare.dropout > 0 < bare.table_decay
    assert bare.batch * 511 <= 30_000 / 10

    stronger = usual.model_copy(update={"table_decay": 2 * usual.table_decay, "dropout": usual.dropout + 0.2})
    one, other = (scaled(recipe, 240_000, 960_000, text=30_000) for recipe in (usual, stronger))
    assert math.isclose(other.table_decay, 2 * one.table_decay, rel_tol=0.1)
    assert math.isclose(other.dropout, one.dropout + 0.2)
    assert one.dropout > usual.dropout


@given(RECIPES, TOKENS, TOKENS, st.integers(600, 10**10))
def test_any_scaling_gives_a_valid_recipe_whose_batch_follows_the_budget(recipe, found_tokens, tokens, text):
    assert scaled(recipe, tokens, tokens, text) == recipe
    new = scaled(recipe, found_tokens, tokens, text)
    assert Recipe.from_params(new.params) == new
    assert (new.batch - recipe.batch) * (tokens - found_tokens) >= 0

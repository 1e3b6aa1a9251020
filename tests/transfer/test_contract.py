"""The contract suite's tests that keep to the base problem's columns, which are all that one prior can take."""

from functools import cache, partial

import pytest

import dkgp
from tests.contract.test_evaluation import test_its_insides_can_be_drawn
from tests.contract.test_interface import (
    test_a_bad_option_is_named,
    test_a_spent_time_budget_still_gives_a_usable_model,
    test_an_unfitted_model_says_so,
    test_global_state_is_neither_read_nor_changed,
    test_sample_y_follows_the_joint_distribution,
    test_the_three_levels_agree,
)
from tests.contract.test_optimization import test_botorch_sees_the_models_own_predictions
from tests.contract.test_posterior import (
    test_batched_conditioning_matches_each_entry_through_several_steps,
    test_batches_of_queries_match_single_ones,
    test_conditioning_is_differentiable,
    test_no_points_give_empty_predictions,
    test_sample_paths_are_fixed_functions_with_the_posteriors_law,
)
from tests.contract.test_slopes_and_indices import (
    test_a_loaded_model_has_the_same_slopes,
    test_its_std_is_that_of_a_small_difference_of_the_function,
    test_the_gradient_is_that_of_predict,
    test_the_indices_are_those_of_predict_on_a_grid,
)
from tests.problems import base
from tests.transfer.problems import prior, waves

# ruff: noqa: F401
pytestmark = pytest.mark.slow


@cache
def _fitted():
    return prior(waves).fit(*base()[:2])


@pytest.fixture
def family():
    return "pretrained"


@pytest.fixture
def make():
    return partial(dkgp.PretrainedRegressor, prior(waves).prior)


@pytest.fixture
def fitted():
    return _fitted()


@pytest.fixture
def posterior(fitted):
    return fitted.posterior_

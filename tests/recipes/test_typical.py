import pytest

from tests.recipes.plans import MOVES, misplanned, plan, refusal, roles_of, shapes_of
from tests.recipes.typical import MODELS

# The layers whose names and shapes suit another role as well.
UNDECIDED = {
    "numbered_cnn_with_norms": ["1.0.weight"],
    "super_resolution": ["conv_up*.weight"],
    "lstm_language_model": ["encoder.weight"],
    "recommender": ["embed_user_MLP.weight", "user_factors.weight"],
}


@pytest.mark.parametrize("build", MODELS, ids=lambda build: build.__name__)
def test_a_typical_model_is_planned_right_or_asks_for_rules(build):
    model = build()
    shapes = shapes_of(model)
    if patterns := UNDECIDED.get(build.__name__):
        message = refusal("ROLE_UNDECIDED", plan, shapes, "flax")
        assert [line.split('"')[1] for line in message.splitlines() if line.startswith("match")] == patterns
    else:
        for preset in MOVES:
            assert misplanned(plan(shapes, preset), shapes, roles_of(model), preset) == []

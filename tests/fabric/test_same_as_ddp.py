"""Fabric programs give the weights, norms and checkpoints of Fabric's "ddp", at every stage."""

import copy
import warnings

import pytest

from tests.fabric.loops import ddp, launched, zero
from tests.fabric.programs import PROGRAMS
from tests.models import assert_same
from tests.ranks import on_ranks


def run(name, strategy, folder):
    function, _, _, arguments = PROGRAMS[name]
    arguments = {key: value() if callable(value) else value for key, value in arguments.items()}
    with launched(strategy, **arguments) as fabric:
        warnings.filterwarnings("ignore", message=".*models that were set up separately")
        return copy.deepcopy(function(fabric, folder))


def compare(name, folder, options):
    _, tolerance, stages, _ = PROGRAMS[name]
    expected = run(name, ddp(), folder)
    for each in options or [{"stage": stage} for stage in stages]:
        assert_same(run(name, zero(**each), folder), expected, tolerance, str(each))


RARE = {
    "a_closure",
    "a_gradient_penalty",
    "a_later_group_from_another_model",
    "a_loss_through_a_frozen_model",
    "a_second_phase_with_a_new_setup",
    "a_teacher_and_an_average",
    "an_optimizer_that_is_never_set_up",
    "float64",
    "sharded_objects_inside_other_values",
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in RARE)) for name in PROGRAMS])
def test_a_program_gives_ddps_result(name, tmp_path, device):
    on_ranks(compare, args=(name, tmp_path, None), device=device)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "two_optimizers_after_the_model",
        "adversarial_models",
        "one_optimizer_for_two_models_and_a_loose_parameter",
        "buffers_and_uneven_evaluation",
        "empty_init_and_a_raw_load",
        "sharded_objects_inside_other_values",
    ],
)
def test_the_sharded_format_holds_ddps_checkpoint(name, tmp_path, device):
    options = [{"stage": stage, "checkpoint_format": "sharded"} for stage in (2, 3)]
    on_ranks(compare, args=(name, tmp_path, options), device=device)


@pytest.mark.parametrize(
    "name",
    [
        "two_optimizers_after_the_model",
        pytest.param("more_backward_passes_than_forward_passes", marks=pytest.mark.slow),
        pytest.param("collectives_on_gradients_and_parameters", marks=pytest.mark.slow),
        pytest.param("copies_of_the_wrapper", marks=pytest.mark.slow),
    ],
)
def test_the_memory_options_change_nothing(name, tmp_path, disk, device):
    options = [
        {"stage": 1, "full_gradients": False, "overlap_param_gather": False},
        {"stage": 2, "offload_optimizer": True, "activation_checkpointing": True, "offload_activations": True},
        {"stage": 3, "offload_optimizer": disk, "offload_parameters": True, "activation_checkpointing": "Layer"},
        {"stage": 3, "shard_size": 1, "reshard_after_forward": False, "units": "Layer"},
    ]
    on_ranks(compare, args=(name, tmp_path, options), device=device)

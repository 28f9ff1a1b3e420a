"""The attributes that the callbacks save outside a `state_dict`."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from paceline.train.objects.attributes import Attributes, encode


def saved_from(attributes):
    attributes.scan()
    return encode(attributes.capture())


def test_after_a_resize_a_rank_keeps_what_its_own_hooks_have_stored():
    def started(rank):
        model = SimpleNamespace(best=9.0)
        attributes = Attributes(model, ())
        model.rank = rank  # as `on_train_start` may do
        return model, attributes

    first, attributes = started(0)
    first.best = 0.5
    saved = saved_from(attributes)
    second, attributes = started(1)
    attributes.restore(saved, "cpu", keep_changed=True)
    assert vars(second) == {"best": 0.5, "rank": 1}


def resumed(change):
    """Returns a new model, with what was saved of a model after `change`."""

    def created():
        model = nn.Sequential(nn.Linear(1, 1).requires_grad_(False), nn.Dropout(0.1))
        model.phase, model.is_ready = "frozen", False
        model[0].length = 1
        model[0].register_buffer("cache", torch.zeros(1), persistent=False)
        return model, Attributes(model, ())

    (first, attributes), (second, later) = created(), created()
    change(first)
    later.restore(saved_from(attributes), "cpu")
    return second


def test_a_flag_is_restored_with_the_change_of_the_layers_that_it_records():
    def unfreeze(model):
        model.phase, model.is_ready, model.should_stop = "whole", True, True
        model[0].requires_grad_(True).eval()
        model[1].p = 0.3

    model = resumed(unfreeze)
    assert (model.phase, model.is_ready, model[1].p) == ("whole", True, 0.3)
    assert model[0].weight.requires_grad and not model[0].training
    assert not hasattr(model, "should_stop")


@pytest.mark.parametrize(
    "set_up",
    [
        lambda model: setattr(model, "writer", object()),
        lambda model: model[1].register_forward_hook(print),
    ],
)
def test_a_value_that_describes_what_a_new_process_lacks_is_not_restored(set_up):
    def change(model):
        set_up(model)
        model.is_ready, model.best = True, 0.5
        model[0].length, model[0].cache = 2, torch.zeros(2)

    model = resumed(change)
    assert (model.is_ready, model.best, model[0].length) == (False, 0.5, 1)

"""The attributes that the callbacks save outside a `state_dict`."""

from types import SimpleNamespace

from paceline.train.objects.attributes import Attributes


def test_after_a_resize_a_rank_keeps_what_its_own_hooks_have_stored():
    def started(rank):
        model = SimpleNamespace(best=9.0)
        attributes = Attributes(model, ())
        model.rank = rank  # as `on_train_start` may do
        return model, attributes

    first, attributes = started(0)
    first.best = 0.5
    saved = attributes.capture()
    second, attributes = started(1)
    attributes.restore(saved, "cpu", keep_changed=True)
    assert vars(second) == {"best": 0.5, "rank": 1}

"""Checks on which ranks draw the same dropout masks."""

from tests.parallel.tensor.models import (
    from_all_ranks,
)


def masks_of(model):
    masks = {"split": [], "whole": []}
    for block in model.blocks:
        for name, found in masks.items():
            hook = lambda _, inputs, output, found=found: found.append((output == 0).tolist())  # noqa: E731
            getattr(block, f"{name}_dropout").register_forward_hook(hook)
    return masks


def assert_masks_differ_where_they_should(masks):
    everyone = from_all_ranks(masks)
    split_masks = [str(mask) for theirs in everyone for mask in theirs["split"]]
    whole_masks = [str(mask) for theirs in everyone[::2] for mask in theirs["whole"]]
    assert len(set(split_masks)) == len(split_masks) > len(everyone)
    assert len(set(whole_masks)) == len(whole_masks) > len(everyone)
    assert [theirs["whole"] for theirs in everyone[::2]] == [theirs["whole"] for theirs in everyone[1::2]]

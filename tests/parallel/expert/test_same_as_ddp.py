from functools import partial

import pytest
import torch
import torch.distributed as dist

from lightning_zero import MoEStrategy
from lightning_zero.testing import RunIf
from tests.models import TINY_BUCKET_MB, assert_same, has_recent_transformers, scaled_precision
from tests.moe.models import EVERY_OPTION, EXPERTS, FAMILIES, Mixture, Pretrained, Trained, be_quiet, fit, tiny
from tests.ranks import on_ranks

CLIP = 0.1
SIZES = {2: [2], 4: [2, 4]}  # expert-parallel, by world size


def compare(name, build, cases, folder):
    arguments = {"gradient_clip_val": CLIP, "accumulate_grad_batches": 2}
    if name == "ours":
        arguments["max_epochs"] = 2
    expected = fit(build, "ddp", folder, **arguments)
    assert expected["saved"]["global_step"] >= 3
    assert expected["seen"][0] > CLIP
    for size, stage in cases:
        strategy = MoEStrategy(stage, expert_parallel_size=size, bucket_size_mb=8 * TINY_BUCKET_MB)
        assert_same(fit(build, strategy, folder, **arguments), expected, path=f"{name}, size {size}, stage {stage}")


def compare_our_layer(folder):
    be_quiet()
    cases = [(size, stage) for size in SIZES[dist.get_world_size()] for stage in (1, 2, 3)]
    compare("ours", lambda: Trained(Mixture(**EVERY_OPTION)), cases, folder)


class Generating(Pretrained):
    def validation_step(self, batch, index):
        self.seen.append(
            self.net.generate(
                batch, max_new_tokens=1 + 3 * self.global_rank, do_sample=False, output_router_logits=False
            )
        )


def compare_generation_and_the_meta_device(folder):
    def checkpointed():
        (model := tiny("mixtral")).gradient_checkpointing_enable()
        return Generating(model)

    def on_meta():
        with torch.device("meta"):
            return Pretrained(tiny("gpt_oss"))

    compare("generate", checkpointed, [(2, 2)], folder)
    experts = fit(on_meta, "moe_ep", folder, max_steps=1)["weights"]["net.model.layers.1.mlp.experts.down_proj"]
    assert experts.std((1, 2)).tolist() == pytest.approx([0.2] * EXPERTS, rel=0.3)
    assert len(experts.unique(dim=0)) == EXPERTS


def compare_families(folder):
    be_quiet()
    for number, family in enumerate(FAMILIES):
        sizes = SIZES[dist.get_world_size()]
        cases = [(size, 1 + (number + size + len(sizes)) % 3) for size in sizes]  # over both worlds, every stage
        implementation = "eager" if number % 2 == len(sizes) % 2 else "grouped_mm"
        options = {"experts_implementation": implementation}
        if family == "granitemoe" and not has_recent_transformers():  # its auxiliary loss fails there, under DDP too
            options["output_router_logits"] = False
        build = partial(tiny, family, **options)
        compare(family, lambda build=build: Pretrained(build()), cases, folder)
    if dist.get_world_size() == 2:
        compare_generation_and_the_meta_device(folder)


@pytest.mark.parametrize("world_size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_our_layer(world_size, tmp_path, device):
    on_ranks(compare_our_layer, world_size, args=(tmp_path,), device=device)


@RunIf(packages=["transformers"])
@pytest.mark.parametrize("world_size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_hugging_face_families(world_size, tmp_path, device):
    on_ranks(compare_families, world_size, args=(tmp_path,), timeout=400, device=device)


def compare_mixed_precision(folder):
    be_quiet()
    for precision in (lambda: {"precision": "bf16-mixed"}, lambda: {"plugins": scaled_precision(init_scale=64.0)}):
        arguments = {"gradient_clip_val": CLIP, "accumulate_grad_batches": 2, "max_epochs": 2}
        expected, *ours = (
            fit(lambda: Trained(Mixture(**EVERY_OPTION)), strategy, folder, **arguments, **precision())["weights"]
            for strategy in ("ddp", MoEStrategy(1), MoEStrategy(2), MoEStrategy(3))
        )
        assert_same(ours, [expected] * 3, 2e-3)


def test_mixed_precision(tmp_path, device):
    on_ranks(compare_mixed_precision, args=(tmp_path,), device=device)

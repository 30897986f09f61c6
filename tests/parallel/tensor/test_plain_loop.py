"""Users' own modules and plans, without a Trainer."""

import copy
import random
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_zero import Topology, gathered, parallelize
from lightning_zero.errors import RanksAbsentError, SetupError
from lightning_zero.testing import spawn
from tests.models import rank_device
from tests.parallel.tensor.dropout import assert_masks_differ_where_they_should, masks_of
from tests.parallel.tensor.models import (
    PLAN,
    VOCABULARY,
    assert_trains_like_one_process,
    build,
    loss_of,
    sgd,
    split,
    tokens,
    train,
)
from tests.ranks import on_ranks

MLP = {"up": "colwise", "down": "rowwise"}


class Mlp(nn.Module):
    def __init__(self, compute, width=12, **others):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down, self.compute = nn.Linear(6, width), nn.Linear(12, 6), compute
        for name, make in others.items():
            setattr(self, name, make())

    def forward(self, x):
        return self.compute(self, x)


def features(batch):
    return batch / VOCABULARY * 4 - 2


def squares(model, batch):
    return (model(features(batch)) - 1).square().sum(-1).mean()


def each_stage_and_optimizer():
    for stage in (1, 2, 3):
        assert_trains_like_one_process(build("net"), stage)
    for setting in "fused", "foreach":

        def adam(parameters, setting=setting):
            return torch.optim.AdamW(parameters, lr=0.01, eps=1e-3, **{setting: True})

        assert_trains_like_one_process(build("net"), 2, optimizer=adam)


def random_layers(size):
    """Widths that nothing divides, some smaller than the number of ranks."""
    for seed in range(6):
        choose = random.Random(seed)
        torch.manual_seed(seed)
        layers, plan, width = [nn.Embedding(VOCABULARY, 5, padding_idx=choose.randrange(VOCABULARY))], {}, 5
        plan["0"] = choose.choice(["embedding_rowwise", "rowwise"])
        for _ in range(3):
            styles = choose.choice([["colwise", "rowwise"], ["colwise_gather_output"], ["rowwise_split_input"]])
            for style in styles:
                following = size * choose.randint(1, 3) if style == "colwise" else choose.randint(1, 7)
                plan[str(len(layers))] = style
                layers += [nn.Linear(width, following, bias=choose.random() < 0.7), nn.Softplus()]
                width = following

        def loss(model, batch):
            return (model(batch) - 4).square().mean()

        assert_trains_like_one_process(nn.Sequential(*layers), choose.randint(1, 3), Topology(size), plan, loss=loss)


def fused_projections_of_unequal_widths():
    def compute(self, x):
        wide, narrow = (fused := self.up(x)).split([fused.shape[-1] * 2 // 3, fused.shape[-1] // 3], -1)
        return self.down(wide * narrow.repeat_interleave(2, -1))

    plan = {"up": "packed_colwise:2,1", "down": "rowwise"}
    assert_trains_like_one_process(Mlp(compute, width=18), 2, plan=plan, loss=squares)


def second_derivatives():
    def penalty(model, batch):
        x = features(batch).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return 10 * slope.square().sum(-1).mean()

    for plan in MLP, {"up": "colwise_gather_output", "down": "rowwise_split_input"}:
        assert_trains_like_one_process(Mlp(lambda self, x: self.down(self.up(x).tanh())), 2, plan=plan, loss=penalty)


def torchs_encoder():
    torch.manual_seed(0)
    reference = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12, batch_first=True), 2).eval()
    plan = {"linear1": "colwise", "linear2": "rowwise"}
    model = parallelize(copy.deepcopy(reference), Topology(2), tensor_parallel_plan=plan)
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False] * 3, [False, False, True]])
    with torch.no_grad():
        torch.testing.assert_close(*(each(x, src_key_padding_mask=padding)[~padding] for each in (model, reference)))


def sixteen_bits():
    def under_autocast(model, batch):
        with torch.autocast(rank_device().type, torch.bfloat16):
            return loss_of(model, batch)

    for stage in (2, 3):
        assert_trains_like_one_process(build("net"), stage, loss=under_autocast, tolerance=2e-3)
    reference = build("net").bfloat16().to(rank_device(), torch.float32)
    model, optimizer = split(build("net").bfloat16(), master_weights=True)
    train(model, optimizer, 1), train(reference, sgd(reference.parameters()), 1)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=2**-8, atol=2e-3, check_dtype=False)


def a_copy_has_its_own_weights():
    model = parallelize(build("net"), Topology(2), tensor_parallel_plan=PLAN)
    twin = copy.deepcopy(model)
    with torch.no_grad():
        model.blocks[0].down.weight.zero_()
    torch.testing.assert_close(twin(tokens(2)), build("net")(tokens(2)))


def dropout():
    for seed in 0, dist.get_rank():
        model, _ = split(build("net", dropout=0.5))
        masks = masks_of(model)
        torch.manual_seed(seed)
        for _ in range(3):
            torch.rand(dist.get_rank())  # as logging on one rank may
            model(tokens(2).to(rank_device()))
        assert_masks_differ_where_they_should(masks)


def without_dropout_no_random_number_is_used():
    model, _ = split(build("net"))
    state = torch.get_rng_state()
    loss_of(model, tokens(2)).backward()
    assert torch.equal(torch.get_rng_state(), state)


def checkpoints_may_start_and_end_anywhere():
    def stages(self):
        return [self.before, self.up, self.inside, self.down, self.after]

    def gradients(start, stop, reentrant):
        def compute(self, x):
            head, middle, tail = (nn.Sequential(*stages(self)[cut]) for cut in cuts)
            return tail(checkpoint(middle, head(x), use_reentrant=reentrant) if len(middle) else head(x))

        cuts = slice(start), slice(start, stop), slice(stop, None)
        model = Mlp(compute, before=nn.Dropout, inside=nn.Dropout, after=nn.Dropout)
        parallelize(model, Topology(2), tensor_parallel_plan=MLP)
        x = features(tokens(4)).requires_grad_()
        model(model(x)).square().sum().backward()
        return [x.grad, *(p.grad for p in model.parameters()), torch.rand(1)]

    expected = gradients(0, 0, None)
    for start, stop in (0, 5), (0, 3), (2, 3), (2, 5):
        for reentrant in True, False:
            torch.testing.assert_close(gradients(start, stop, reentrant), expected)


def unsuitable_plans():
    def refused(message, compute, plan=MLP, **arguments):
        model = parallelize(Mlp(compute, **arguments), Topology(2), tensor_parallel_plan=plan)
        with pytest.raises(SetupError, match=message):
            model(features(tokens(4)))

    other = r"does not suit `Mlp`: it computes something else"
    refused(other, lambda self, x: self.down(F.glu(self.up(x))), width=24)
    refused(other, lambda self, x: self.down(self.up(x).softmax(-1)))
    refused(other, lambda self, x: (self.down(hidden := self.up(x)), hidden.mean()))
    refused("fails on split", lambda self, x: self.down(self.norm(self.up(x))), norm=lambda: nn.LayerNorm(12))
    refused('add "act.weight": "replicated_with', lambda self, x: self.down(self.act(self.up(x))), act=nn.PReLU)
    refused("must give it the same input", lambda self, x: self.down(self.up(x + dist.get_rank())))
    plan = MLP | {"act.weight": "replicated_with_grad_allreduce"}
    model = Mlp(lambda self, x: self.down(self.act(self.up(x))), act=nn.PReLU)
    assert_trains_like_one_process(model, 2, plan=plan, loss=squares)


def the_trial_leaves_no_trace():
    def compute(self, x):
        self.calls.append(len(x))
        return self.down(self.up(self.norm(x.mul_(2))))

    model = Mlp(compute, norm=lambda: nn.BatchNorm1d(6), calls=list)
    reference = copy.deepcopy(model)
    parallelize(model, Topology(2), tensor_parallel_plan=MLP)
    torch.testing.assert_close(model(features(tokens(4))), reference(features(tokens(4))))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert model.calls == [4]


def bad_batches():
    def new():
        return parallelize(build("net"), Topology(2), tensor_parallel_plan=PLAN)

    for invalid in -1, VOCABULARY:
        with pytest.raises(IndexError):
            new()(torch.tensor([[0, invalid]]))
    with pytest.raises(SetupError, match=r"different batches.*data_parallel_rank"):
        new()(tokens(2, seed=dist.get_rank()))
    model = new()
    model(tokens(2)), model(tokens(2))
    with pytest.raises(SetupError, match="different batches"):
        model(tokens(2 + dist.get_rank()))


def one_rank_alone():
    limit = timedelta(seconds=0.5)
    model = parallelize(build("net"), Topology(2), tensor_parallel_plan=PLAN, rank_timeout=limit)
    with gathered(model):
        if dist.get_rank() == 0:
            torch.testing.assert_close(model(tokens(2)), build("net")(tokens(2)))
    if dist.get_rank() == 0:
        with pytest.raises(RanksAbsentError, match=r"Net needs ranks 0, 1.*gathered"), torch.no_grad():
            model(tokens(2))
    dist.barrier()


def training(size):
    each_stage_and_optimizer()
    random_layers(size)
    dropout()
    without_dropout_no_random_number_is_used()


def unusual_layers_and_precisions():
    fused_projections_of_unequal_widths()
    second_derivatives()
    sixteen_bits()


def other_uses_and_mistakes():
    torchs_encoder()
    a_copy_has_its_own_weights()
    checkpoints_may_start_and_end_anywhere()
    unsuitable_plans()
    the_trial_leaves_no_trace()
    bad_batches()
    one_rank_alone()


@pytest.mark.parametrize("world_size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_training(world_size, device):
    on_ranks(training, world_size, args=(world_size,), device=device)


def test_unusual_layers_and_precisions(device):
    on_ranks(unusual_layers_and_precisions, device=device)


def test_other_uses_and_mistakes():
    spawn(other_uses_and_mistakes)

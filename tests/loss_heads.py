"""The loss head beside torch's, for the CPU's tests and the GPU's."""

import torch
import torch.nn.functional as F
from harness import DEVICE, rand
from training import leaves

import qgemm.torch as qt

# Tokens, the spread of the logits, what they have in common, and how often the best is the target.
HEADS = {
    "untrained": (16384, 0.2, 0, 0.0),
    "trained": (2304, 4.0, 20, 0.5),
    "far_from_zero": (2304, 4.0, -100, 0.5),
    "sure_and_wrong": (2304, 60.0, 0, 0.0),
}


def head(name, width=128, classes=1003):
    tokens, spread, offset, accuracy = HEADS[name]
    x, weight = rand(tokens, width), rand(classes, width, scale=spread * width**-0.5)
    x[:, 0], weight[:, 0] = 1, offset
    tensors = {"x": x, "weight": weight, "bias": rand(classes, scale=0.1)}
    best = F.linear(x.float(), weight.float()).argmax(1)
    right = torch.rand(tokens, device=DEVICE) < accuracy
    target = torch.where(right, best, torch.randint_like(best, classes))
    target[::7] = -100
    return tensors, target


def loss_gradients(loss, tensors, dtype=None):
    """A third, as when three batches accumulate, is a scale that bf16 must round."""
    given = leaves(tensors, dtype=dtype)
    found = torch.autograd.grad(loss(**given).sum() / 3, list(given.values()))
    return dict(zip(given, found, strict=True))


def errors(tensors, target, reduction):
    """Each gradient's distance from float64: ours, and torch's with its softmax in fp32."""

    def ours(x, weight, bias=None):
        return qt.linear_cross_entropy(x, weight, target, bias, reduction=reduction)

    def plain(x, weight, bias=None):
        """It rounds where torch does, without its bf16 products, which are slow on a CPU."""
        wide = torch.promote_types(x.dtype, torch.float32)
        logits = F.linear(x.to(wide), weight.to(wide), None if bias is None else bias.to(wide)).to(
            x.dtype
        )
        return F.cross_entropy(logits.to(wide), target, reduction=reduction)

    exact = loss_gradients(plain, tensors, torch.float64)
    found = [loss_gradients(loss, tensors) for loss in (ours, plain)]
    return {
        name: [((each[name] - wanted).norm() / wanted.norm()).item() for each in found]
        for name, wanted in exact.items()
    }


def assert_rounds_no_worse_than_torch(name, reduction):
    """Without a bias, the gradients come from odds."""
    tensors, target = head(name)
    for given in (tensors, {name: tensors[name] for name in ("x", "weight")}):
        for gradient, (ours, theirs) in errors(given, target, reduction).items():
            assert ours <= theirs, gradient


def assert_a_wrong_label_poisons(label, reduction, dtype, wrap=lambda loss: loss):
    shapes = {"x": (40, 128), "weight": (1003, 128), "bias": (1003,)}
    tensors = {name: rand(*shape, dtype=dtype, scale=0.3) for name, shape in shapes.items()}
    target = torch.randint(1003, (40,), device=DEVICE)
    target[3], target[5] = label, -100

    @wrap
    def loss(x, weight, bias):
        return qt.linear_cross_entropy(x, weight, target, bias, reduction=reduction)

    found = loss_gradients(loss, tensors)
    assert loss(**tensors).sum().isnan()
    assert found["weight"].isnan().all() and found["bias"].isnan().all()
    assert found["x"].isnan().all(1).nonzero().tolist() == [[3]] and not found["x"][5].any()

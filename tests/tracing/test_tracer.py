"""A traced function is compared with torch on other inputs than those it was traced with."""

import pytest
import timm
import torch
from helpers import needs_onnx_runtime
from torch.nn import functional

pytest.importorskip("onnx")

from partnet.models.box_ops import ImageBatch, crop_and_resize
from partnet.models.tensor_ops import run_on_subset
from partnet.tracing.functions import OnnxFunction

pytestmark = needs_onnx_runtime

TABLE = torch.arange(24.0).view(6, 4)
FUNCTIONS = {
    "arithmetic": lambda x: (1 - x / 3).abs().rsqrt() * x.add(x, alpha=2) ** 2 - 2**x,
    "integer division": lambda x: ((9 * x).long() // 4, (9 * x).long() % 4, (9 * x).long() / 4),
    "masks": lambda x: (torch.where(x > 0, x < 1, x != x.amin(1, True)).all(2), ~(x <= 0) * (x >= -1), (x > 0).sum(1)),
    "masked_fill and clamp": lambda x: x.masked_fill(x > 1, -torch.inf).clamp(min=-2).clamp(max=x.mean(1, True)),
    "reductions": lambda x: (x.var(1), x.std((1, 2), correction=0), x.norm(dim=2), x.logsumexp(1), x.cumsum(2)),
    "ranking": lambda x: (*x.max(dim=1), x.argmin(2), *x.topk(2, 1), *x.round().sort(stable=True, descending=True)),
    "layout": lambda x: torch.stack([x.flip(1), x.roll(2, 1)], -1).flatten(2)[:, 1::2].tile(2).chunk(3, 2),
    "padding": lambda x: functional.pad(x, (1, 0, 2, 3), value=7),
    "gather rows": lambda x: x.gather(1, x[..., 0].topk(3).indices[..., None].expand(-1, -1, 4)),
    "gather elements": lambda x: x.gather(1, x.argsort(1)),
    "indexing": lambda x: (TABLE[x.argmax(1)], TABLE[x.argmax(1), -x.argmax(2)[:, :4]], x[:, [2, -1]]),
    "scatter": lambda x: (
        torch.zeros_like(x).scatter_add_(1, x.argsort(1) // 2, x),
        x.scatter(2, x.argmax(2, True), 5),
    ),
    "in place": lambda x: (y := x * 2, y + 1, y.relu_().add_(x)),
    "products": lambda x: (torch.einsum("btn,bsn->bts", x, x), x @ TABLE.T, functional.linear(x, TABLE, TABLE[:, 0])),
    "activations": lambda x: [f(x) for f in (functional.gelu, functional.silu, functional.hardsigmoid, torch.tanh)],
    "decomposed operators": lambda x: (functional.softplus(x), torch.lerp(x, 2 * x, 0.3)),
    "attention": lambda x: functional.scaled_dot_product_attention(x, 2 * x, -x, x @ x.mT > 0),
    "group norm": lambda x: functional.group_norm(x, 2, TABLE[:, 0], TABLE[:, 1]),
    "channels-last pooling": lambda x: functional.adaptive_avg_pool2d(x.view(-1, 3, 2, 4).permute(0, 3, 1, 2), 1),
    "resizing": lambda x: functional.interpolate(x[:, None], (9, 7), mode="bilinear"),
    "nested branches": lambda x: run_on_subset(
        lambda y: (run_on_subset(torch.exp, y[:, 0, 1] > 0, (y,), -y), y.sum(1)),
        x[:, 0, 0] > 0,
        (x,),
        (torch.zeros_like(x), x[:, 0]),
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_traced_operators_match_torch(name, caplog):
    inputs = torch.randn(16, 6, 4, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(OnnxFunction(FUNCTIONS[name])(inputs), FUNCTIONS[name](inputs), atol=1e-5, rtol=1e-4)
    assert not caplog.records


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext", "test_byobnet", "test_vit"])
@torch.no_grad()
def test_traced_backbones_match_torch(name, caplog):
    torch.manual_seed(0)
    model, inputs = timm.create_model(name).eval(), torch.randn(2, 3, 160, 160)
    actual = OnnxFunction(model.forward_features)(inputs)
    torch.testing.assert_close(actual, model.forward_features(inputs), atol=1e-4, rtol=1e-3)
    assert not caplog.records


@pytest.mark.parametrize("output_size", [9, 50])
def test_traced_crop_matches_torch_at_edges_and_when_flipped(output_size):
    pixels = torch.randint(256, (4, 3, 40, 40), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    images = ImageBatch(pixels, torch.tensor([[40.0, 40], [40, 25], [13, 40], [1, 1]]))
    boxes = torch.tensor([[0.0, 0, 40, 40], [33.3, 2.5, 4.1, 30], [-5, 10, 20, 40], [0, 0, 1, 1]])
    actual = OnnxFunction(crop_and_resize)(images, boxes, output_size)
    torch.testing.assert_close(actual, crop_and_resize(images, boxes, output_size), atol=5e-3, rtol=0)


def write_first_column(x):
    y = x.clone()
    y[:, 0] *= 2
    return y


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x if x.sum() > 0 else -x, "reads the values"),
        (lambda x: x * x.tolist()[0][0], "reads the values"),
        (write_first_column, "in place"),
        (lambda x: torch.fft.fft(x).real, "aten._fft"),
    ],
)
def test_an_untraceable_function_runs_in_torch_with_a_warning(function, cause, caplog):
    traced = OnnxFunction(function)
    for inputs in (torch.tensor([[1.0, 2.0]]), torch.tensor([[-3.0, 2.0]])):
        assert torch.equal(traced(inputs), function(inputs))
    assert len(caplog.records) == 1 and cause in caplog.text

"""Small torch models of many kinds, and their export to ONNX by either of torch's exporters."""

import warnings
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional


class Case(NamedTuple):
    module: nn.Module
    inputs: dict
    """By name: an example, and the names of its dynamic axes."""


def ids(rows, *shape):
    return torch.randint(2, rows, shape)


def ones(*shape):
    return torch.ones(shape, dtype=torch.int64)


def export(make, path, *, dynamo=False):
    torch.manual_seed(0)
    module, inputs = make()
    examples, axes = zip(*inputs.values(), strict=True)
    dynamic = {"dynamic_axes": dict(zip(inputs, axes, strict=True)), "opset_version": 17}
    if dynamo:
        dynamic = {"dynamic_shapes": (tuple(dict.fromkeys(each, torch.export.Dim.AUTO) for each in axes),)}
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(module.eval(), examples, path, input_names=[*inputs], dynamo=dynamo, verbose=False, **dynamic)
    return path


class Layers(nn.Module):
    """A function of its layers and its inputs."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


ROWS, TOKENS = {0: "batch"}, {0: "batch", 1: "sequence"}


def recommender(**options):
    def forward(self, dense, items, offsets, user):
        return self.top(torch.cat([self.bottom(dense).relu(), self.bag(items, offsets), self.users(user)], 1)).sigmoid()

    layers = {"bag": nn.EmbeddingBag(5000, 8, **options), "users": nn.Embedding(300, 8)}
    offsets = torch.tensor([0, 2, 5, 9] if options.get("include_last_offset") else [0, 2, 5])
    return Case(
        Layers(forward, bottom=nn.Linear(13, 8), top=nn.Linear(24, 1), **layers),
        {
            "dense": (torch.randn(3, 13), ROWS),
            "items": (ids(5000, 9), {0: "n"}),
            "offsets": (offsets, ROWS if len(offsets) == 3 else {0: "m"}),
            "user": (ids(300, 3), ROWS),
        },
    )


def weighted_bags():
    def forward(self, items, offsets, weights):
        return self.bag(items, offsets, weights)

    return Case(
        Layers(forward, bag=nn.EmbeddingBag(5000, 8, mode="sum")),
        {"a": (ids(5000, 9), {0: "n"}), "b": (torch.tensor([0, 2, 5]), {0: "m"}), "c": (torch.rand(9), {0: "k"})},
    )


def dlrm():
    def forward(self, dense, offsets, items):
        bags = [bag(items[index], offsets[index]) for index, bag in enumerate(self.bags)]
        features = torch.stack([self.bottom(torch.log(dense + 1)), *bags], 1)
        return torch.bmm(features, features.transpose(1, 2)).flatten(1).sigmoid()

    bags = nn.ModuleList(nn.EmbeddingBag(rows, 8, mode="sum") for rows in (40, 3000, 700))
    return Case(
        Layers(forward, bottom=nn.Linear(13, 8), bags=bags),
        {
            "dense": (torch.rand(4, 13), ROWS),
            "offsets": (torch.tensor([[0, 2, 5, 6]] * 3), {1: "batch"}),
            "items": (ids(40, 3, 9), {1: "n"}),
        },
    )


def fixed_bags():
    return Case(Layers(lambda self, x: self.bag(x), bag=nn.EmbeddingBag(900, 8)), {"x": (ids(900, 3, 5), TOKENS)})


def tabular():
    def forward(self, x):
        columns = [table(x[:, index].long()) for index, table in enumerate(self.tables)]
        return self.top(torch.cat([*columns, x[:, 3:].sqrt()], 1))

    tables = nn.ModuleList(nn.Embedding(rows, 4) for rows in (7, 2000, 90))
    return Case(Layers(forward, tables=tables, top=nn.Linear(14, 1)), {"x": (ids(7, 3, 5).float(), ROWS)})


def factorization():
    def forward(self, fields):
        vectors = self.table(fields + fields.new_tensor([0, 100, 130]))
        return (vectors.sum(1) ** 2 - (vectors**2).sum(1)).sum(1)

    return Case(Layers(forward, table=nn.Embedding(1130, 8)), {"fields": (ids(30, 4, 3), ROWS)})


def decoder():
    def forward(self, tokens, positions, mask, past):
        x = self.tokens(tokens) + self.positions(positions)
        keys = torch.cat([past, self.key(x)], 1)
        scores = x @ keys.transpose(1, 2) + (1 - mask[:, None].float()) * -1e9
        return self.head(scores.softmax(-1) @ keys), keys

    layers = {"tokens": nn.Embedding(2000, 16), "positions": nn.Embedding(40, 16)}
    return Case(
        Layers(forward, key=nn.Linear(16, 16), head=nn.Linear(16, 2000), **layers),
        {
            "input_ids": (ids(2000, 2, 3), TOKENS),
            "position_ids": (ids(40, 2, 3), TOKENS),
            "attention_mask": (ones(2, 8), {0: "batch", 1: "keys"}),
            "past": (torch.randn(2, 5, 16), {0: "batch", 1: "past_length"}),
        },
    )


def encoder():
    def forward(self, tokens, padding):
        x = self.tokens(tokens) + self.positions[:, : tokens.shape[1]]
        return self.layer(x, src_key_padding_mask=padding)

    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, activation=functional.silu)
    return Case(
        Layers(forward, tokens=nn.Embedding(800, 16), positions=nn.Parameter(torch.randn(1, 20, 16)), layer=layer),
        {"x": (ids(800, 2, 7), TOKENS), "y": (torch.zeros(2, 7, dtype=torch.bool), TOKENS)},
    )


def packed_lstm():
    def forward(self, tokens, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(self.tokens(tokens), lengths, batch_first=True, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0]

    return Case(
        Layers(forward, tokens=nn.Embedding(800, 8), lstm=nn.LSTM(8, 8, batch_first=True, bidirectional=True)),
        {"tokens": (ids(800, 2, 7), TOKENS), "lengths": (torch.tensor([7, 4]), ROWS)},
    )


def speech():
    def forward(self, audio, lengths, state):
        spectrum = torch.stft(audio, 400, 160, window=torch.hann_window(400), return_complex=False)
        frames = self.conv(spectrum.pow(2).sum(-1).clamp(min=1e-6).log()).transpose(1, 2)
        valid = torch.arange(frames.shape[1])[None] < (lengths // 320 + 1)[:, None]
        return (self.gru(frames, state)[0] * valid[..., None]).sum(1) / valid.sum(1, keepdim=True)

    return Case(
        Layers(forward, conv=nn.Conv1d(201, 8, 3, 2, 1), gru=nn.GRU(8, 8, batch_first=True)),
        {
            "audio": (torch.randn(2, 4000), {0: "batch", 1: "n"}),
            "lengths": (torch.tensor([4000, 900]), ROWS),
            "state": (torch.zeros(1, 2, 8), {1: "batch"}),
        },
    )


def classifier():
    convolutions = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 4, 3, 2)
    net = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(4 * 7 * 7, 10))
    return Case(
        Layers(lambda self, x, y: functional.cross_entropy(self.net(x), y), net=net),
        {"image": (torch.randn(2, 3, 32, 32), {0: "batch", 2: "h", 3: "w"}), "label": (ids(10, 2), ROWS)},
    )


def diffusion():
    def forward(self, sample, step, label):
        x = self.first(sample) + self.labels(label)[..., None, None]
        up = functional.interpolate(self.down(x), scale_factor=3.0)
        return self.last(torch.cat([x, up], 1)) / torch.linspace(0.1, 1, 1000)[step].sqrt()[:, None, None, None]

    layers = {"first": nn.Conv2d(4, 8, 3, padding=1), "down": nn.Conv2d(8, 8, 3, 3), "last": nn.Conv2d(16, 4, 1)}
    return Case(
        Layers(forward, labels=nn.Embedding(10, 8), **layers),
        {
            "sample": (torch.randn(2, 4, 12, 12), {0: "batch", 2: "h", 3: "w"}),
            "step": (ids(1000, 2), ROWS),
            "label": (ids(10, 2), ROWS),
        },
    )


def graph_network():
    def forward(self, nodes, edges, kinds):
        source, target = edges
        messages = self.message(nodes[source]) * functional.one_hot(kinds, 6).float()
        return nodes.new_zeros(nodes.shape[0], 6).scatter_add(0, target[:, None].expand(-1, 6), messages)

    return Case(
        Layers(forward, message=nn.Linear(5, 6)),
        {
            "nodes": (torch.randn(7, 5), {0: "nodes"}),
            "edges": (ids(7, 2, 11), {1: "edges"}),
            "kinds": (ids(6, 11), {0: "edges"}),
        },
    )


def pooling():
    def forward(self, tokens, mask, lengths, hashed):
        x = self.tokens(tokens.int() + 2) + self.hashed(hashed % 500)
        last = x[torch.arange(x.shape[0]), lengths - 1]
        return last + x.masked_fill(mask[..., None] == 0, 0).sum(1) / mask.sum(1, keepdim=True)

    return Case(
        Layers(forward, tokens=nn.Embedding(600, 8), hashed=nn.Embedding(500, 8)),
        {
            "a": (ids(500, 2, 7), TOKENS),
            "b": (ones(2, 7), TOKENS),
            "c": (torch.tensor([7, 3]), ROWS),
            "d": (ids(500, 2, 7), TOKENS),
        },
    )


def sampler():
    def forward(self, logits, temperature, seen, penalty):
        logits = logits.scatter(1, seen, logits.gather(1, seen) / penalty)
        return (logits / temperature).softmax(-1).topk(50)[0].log()

    return Case(
        Layers(forward),
        {
            "logits": (torch.randn(2, 400), {0: "batch", 1: "vocabulary"}),
            "temperature": (torch.tensor(0.7), {}),
            "seen": (ids(400, 2, 5), TOKENS),
            "penalty": (torch.tensor([1.2]), {}),
        },
    )


CASES = {
    "recommender": recommender,
    "recommender_max": lambda: recommender(mode="max"),
    "recommender_last_offset": lambda: recommender(mode="sum", include_last_offset=True),
    **{
        make.__name__: make
        for make in (
            *(weighted_bags, dlrm, fixed_bags, tabular, factorization, decoder, encoder, packed_lstm),
            *(speech, classifier, diffusion, graph_network, pooling, sampler),
        )
    },
}

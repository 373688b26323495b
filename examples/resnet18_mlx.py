"""Prepares ResNet-18 for MLX, and checks that it gives PyTorch's logits.

Needs torch, safetensors and mlx (on Linux, "mlx[cpu]"). It downloads timm/resnet18.a1_in1k, 47 MB, once.
"""

import tempfile
from pathlib import Path

import mlx.core as mx
import mlx.nn as mnn
import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

import restride

MODEL = "timm/resnet18.a1_in1k"
STAGES = {"layer1": (64, 64, 1), "layer2": (64, 128, 2), "layer3": (128, 256, 2), "layer4": (256, 512, 2)}
"""Each stage's input channels, output channels and stride."""


class TorchBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend([nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)])

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class TorchResNet18(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        for name, (inputs, outputs, stride) in STAGES.items():
            self.add_module(name, nn.Sequential(TorchBlock(inputs, outputs, stride), TorchBlock(outputs, outputs, 1)))
        self.fc = nn.Linear(512, 1000)

    def forward(self, images):
        x = torch.max_pool2d(self.bn1(self.conv1(images)).relu(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


class MlxBlock(mnn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1, self.bn1 = mnn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), mnn.BatchNorm(outputs)
        self.conv2, self.bn2 = mnn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), mnn.BatchNorm(outputs)
        self.downsample = []
        if stride > 1:
            self.downsample = [mnn.Conv2d(inputs, outputs, 1, stride, bias=False), mnn.BatchNorm(outputs)]

    def __call__(self, x):
        residual = self.bn2(self.conv2(mnn.relu(self.bn1(self.conv1(x)))))
        for layer in self.downsample:
            x = layer(x)
        return mnn.relu(residual + x)


class MlxResNet18(mnn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = mnn.Conv2d(3, 64, 7, 2, 3, bias=False), mnn.BatchNorm(64)
        for name, (inputs, outputs, stride) in STAGES.items():
            self[name] = [MlxBlock(inputs, outputs, stride), MlxBlock(outputs, outputs, 1)]
        self.fc = mnn.Linear(512, 1000)

    def __call__(self, images):
        x = mnn.MaxPool2d(3, 2, 1)(mnn.relu(self.bn1(self.conv1(images))))
        for block in (*self.layer1, *self.layer2, *self.layer3, *self.layer4):
            x = block(x)
        return self.fc(x.mean((1, 2)))


def mlx_logits(images):
    with tempfile.TemporaryDirectory() as folder, restride.connect() as client:
        prepared = Path(folder, "resnet18-mlx.safetensors")
        client.prepare(f"hf:{MODEL}", prepared, preset="mlx")
        # MLX's batch norm keeps no count of its batches.
        weights = [(name, mx.array(array)) for name, array in restride.load(prepared).items() if array.ndim]
    model = MlxResNet18().load_weights(weights, strict=True)
    model.eval()
    return np.array(model(mx.array(images.transpose(0, 2, 3, 1))))


def torch_logits(images):
    model = TorchResNet18().eval()
    model.load_state_dict(load_file(hf_hub_download(MODEL, "model.safetensors")), strict=True)
    with torch.no_grad():
        return model(torch.from_numpy(images)).numpy()


def main():
    images = np.random.default_rng(0).standard_normal((1, 3, 224, 224), dtype=np.float32)
    ours, theirs = mlx_logits(images), torch_logits(images)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)
    print(f"MLX and PyTorch agree on all {ours.size} logits, to within {np.abs(ours - theirs).max():.1e}.")


if __name__ == "__main__":
    main()

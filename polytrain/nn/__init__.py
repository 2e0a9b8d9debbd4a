"""The layers that portable models are written in. Names and arithmetic are PyTorch's; tensors are channels-last."""

from polytrain.nn import init
from polytrain.nn.activations import GELU, Flatten, Identity, LeakyReLU, ReLU, Sigmoid, SiLU, Tanh
from polytrain.nn.containers import ModuleDict, ModuleList, Sequential
from polytrain.nn.layers import (
    AdaptiveAvgPool2d,
    AdaptiveAvgPool3d,
    AvgPool2d,
    AvgPool3d,
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    Conv2d,
    Conv3d,
    ConvTranspose2d,
    ConvTranspose3d,
    Dropout,
    Embedding,
    GroupNorm,
    LayerNorm,
    Linear,
    MaxPool2d,
    MaxPool3d,
    PReLU,
    sync_batch_norm,
)
from polytrain.nn.module import Buffer, Module, Parameter

__all__ = [
    "GELU", "AdaptiveAvgPool2d", "AdaptiveAvgPool3d", "AvgPool2d", "AvgPool3d", "BatchNorm1d", "BatchNorm2d",
    "BatchNorm3d", "Buffer", "Conv2d", "Conv3d", "ConvTranspose2d", "ConvTranspose3d", "Dropout", "Embedding",
    "Flatten", "GroupNorm", "Identity", "LayerNorm", "LeakyReLU", "Linear", "MaxPool2d", "MaxPool3d", "Module",
    "ModuleDict", "ModuleList", "PReLU", "Parameter", "ReLU", "Sequential", "SiLU", "Sigmoid", "Tanh", "init",
    "sync_batch_norm",
]  # fmt: skip

"""The layers that portable models are written in.

Names, defaults and arithmetic are PyTorch's, but tensors are channels-last: a batch of images has the shape
(batch, height, width, channels). A model only describes a network, and each Trainer builds it from its own
framework's parts.
"""

from polytrain.nn import init
from polytrain.nn.activations import GELU, Flatten, Identity, LeakyReLU, ReLU, Sigmoid, SiLU, Tanh
from polytrain.nn.attention import MultiheadAttention, RMSNorm, TransformerEncoderLayer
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
from polytrain.nn.translated import from_torch

__all__ = [
    "GELU", "AdaptiveAvgPool2d", "AdaptiveAvgPool3d", "AvgPool2d", "AvgPool3d", "BatchNorm1d", "BatchNorm2d",
    "BatchNorm3d", "Buffer", "Conv2d", "Conv3d", "ConvTranspose2d", "ConvTranspose3d", "Dropout", "Embedding",
    "Flatten", "GroupNorm", "Identity", "LayerNorm", "LeakyReLU", "Linear", "MaxPool2d", "MaxPool3d", "Module",
    "ModuleDict", "ModuleList", "MultiheadAttention", "PReLU", "Parameter", "RMSNorm", "ReLU", "Sequential", "SiLU",
    "Sigmoid", "Tanh", "TransformerEncoderLayer", "from_torch", "init", "sync_batch_norm",
]  # fmt: skip

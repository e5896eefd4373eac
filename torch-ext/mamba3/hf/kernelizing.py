"""The package's layers in place of the functions that transformers' own Mamba families take from the Hub."""

from dataclasses import dataclass
from typing import Any

from kernels import Mode
from torch import nn
from transformers import KernelConfig
from transformers.utils.kernel_config import KERNELS_SUPPORTED_DEVICE_TYPES

from .. import layers

# Not mamba_split_conv1d_scan_combined: transformers passes it no padding mask, and no adapter on out_proj.
NAMES = (
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "mamba_chunk_scan_combined",
    "selective_state_update",
    "mamba3_siso_combined",
)
_SCANS = {"mamba_chunk_scan_combined", "selective_state_update", "mamba3_siso_combined"}


@dataclass(frozen=True)
class _Loaded:
    """What `kernels` takes for a repository. The layer is this copy's, so a wheel needs no Hub."""

    layer: type[nn.Module]

    @property
    def layer_name(self) -> str:
        return self.layer.__name__

    def load(self) -> type[nn.Module]:
        return self.layer


class _ForAnyFamily(KernelConfig):
    """A plain one refuses a name that the model lacks, and serves one model, on one kind of device, in one mode."""

    def sanitize_kernel_mapping(self, model: Any) -> None:
        if not _names_in(model) & _SCANS:
            raise ValueError(f"{type(model).__name__} has none of the scans that mamba3 replaces: {sorted(_SCANS)}")

    def create_compatible_mapping(self, model: Any, compile: bool = False) -> None:
        devices = ("cpu", *KERNELS_SUPPORTED_DEVICE_TYPES)
        mapping = {
            name: {device: {Mode.FALLBACK: _Loaded(getattr(layers, name))} for device in devices} for name in NAMES
        }
        model.kernel_config = KernelConfig(mapping, inherit_mapping=False)  # which the model reads at each new mode


def kernel_config() -> KernelConfig:
    """The `kernel_config` for `from_pretrained` or `set_use_kernels` of transformers' Mamba-2 and Mamba-1 families.

    It maps those of the convolutions, the scan and the state update that the model has, for inference and training.
    It maps no other layer, and refuses a model without such a scan. One config serves any number of models.
    """
    return _ForAnyFamily(inherit_mapping=False)


def _names_in(model: nn.Module) -> set[str]:
    config = KernelConfig()
    config.store_registered_layer_names(model)
    return set(config.registered_layer_names.values())

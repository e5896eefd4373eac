"""The vLLM plugin. vLLM finds `register` through the wheel's entry point, and calls it in each of its processes."""

import importlib.metadata
import logging

SUPPORTED = ("0.35", "0.36")  # the plugin subclasses parts of vLLM that change from one minor version to the next

__all__ = ["register"]


def register() -> None:
    """Makes vLLM know the package's checkpoints. Under another version of vLLM it only warns."""
    version = importlib.metadata.version("vllm")
    if ".".join(version.split(".")[:2]) not in SUPPORTED:
        logging.getLogger("vllm.mamba3").warning(
            "mamba3 supports vLLM %s, but %s is installed, so it will serve no Mamba-3 checkpoint. "
            "Other models are not affected.",
            " and ".join(SUPPORTED),
            version,
        )
        return
    from . import registry

    registry.fill_tables()

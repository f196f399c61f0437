"""Runs a PyTorch model whose weights are larger than the device, or than the host."""

# _offload     the call and its handle: which tensors are streamed, and putting them into the model and back
# _slots       a model's tensors, and what is refused
# _checkpoint  where a checkpoint has each tensor; _transformers knows that library's names and buffers
# _source      one tensor's bytes, in memory or in files
# _weight      the tensor that stands in the model, and turns each operation into a step; _experts splits some
# _store       the steps: the only module that sees an address

from ._offload import Offload, offload

__all__ = ["Offload", "offload"]

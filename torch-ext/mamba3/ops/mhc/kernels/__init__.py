"""The operators as Triton kernels. Importing this imports triton.

Each function takes its operator's arguments, with at least one token, then the contiguous results to fill in. Tensors
with an axis h are read through their strides; the small ones are made contiguous. The number of tokens T is not
specialised on, and sets the order of no sum within a token. There are no atomics.
"""

from .passes import linked_pre, linked_pre_backward, pre, pre_backward
from .sinkhorns import sinkhorn, sinkhorn_backward
from .streams import expand, expand_backward, linked_post, linked_post_backward, post, post_backward

__all__ = [
    "expand",
    "expand_backward",
    "linked_post",
    "linked_post_backward",
    "linked_pre",
    "linked_pre_backward",
    "post",
    "post_backward",
    "pre",
    "pre_backward",
    "sinkhorn",
    "sinkhorn_backward",
]

"""tf.function, with less overhead on each call."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tree
from tensorflow.python.eager import context
from tensorflow.python.framework.constant_op import convert_to_eager_tensor


class Compiled:
    """Takes nests of arrays, tensors and None, and is traced once for each set of shapes.

    tf.function spends longer working out a batch's signature than a small network takes to
    learn from it, so this goes straight to the trace, through the pinned TensorFlow's internals.
    """

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self._function, self._options = function, options
        self._traces: dict[tuple[Any, ...], Any] = {}

    def _trace(self, arguments: Any, tensors: list[tf.Tensor]) -> Any:
        def flat(*inputs: tf.Tensor) -> Any:
            given = iter(inputs)
            return self._function(
                *tree.map_structure(lambda leaf: None if leaf is None else next(given), arguments)
            )

        return tf.function(flat, **self._options).get_concrete_function(*tensors)

    def __call__(self, *arguments: Any) -> Any:
        eager = context.context()
        tensors = [
            leaf if isinstance(leaf, tf.Tensor) else convert_to_eager_tensor(leaf, eager)
            for leaf in tree.flatten(arguments)
            if leaf is not None
        ]
        key = tuple([(tensor._shape_tuple(), tensor._datatype_enum()) for tensor in tensors])
        if key not in self._traces:
            self._traces[key] = self._trace(arguments, tensors)
        trace = self._traces[key]
        return trace._call_flat(tensors, trace.captured_inputs)

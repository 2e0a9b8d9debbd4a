"""TensorFlow's TPUStrategy."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from polytrain.data.loading.batch import Batch
from polytrain.errors import PolytrainError
from polytrain.step.options import Device
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain_tf import precision
from polytrain_tf.step import replica_count
from polytrain_tf.step.tracing import Traced
from polytrain_tf.strategies.mirrored import Replicated


class TPU(Replicated):
    """Trains one replica on each core of a TPU. A short last batch is dropped, as all steps need one shape.

    Args:
        name: "local" on a TPU VM, or else the TPU's name or its `grpc://` address.
        **resolver_options: Keywords for `TPUClusterResolver`, such as `zone` and `project`.
    """

    static_shapes, undoes_steps = True, False
    # All cores run one program, so none can take a share of its own of a joined batch.
    splits_calls = False
    rehearse = None  # type: ignore[assignment]

    def __init__(self, name: str, **resolver_options: Any) -> None:
        # Given no name, the resolver would search the environment and ask the cloud's metadata server.
        if not name or not isinstance(name, str):
            raise PolytrainError('Name the TPU: strategy="tpu:local" on a TPU VM, or else "tpu:NAME".')
        self._name, self._resolver_options = name, resolver_options

    def _join(self, device: Device) -> list[str]:
        if self.program.precision.name in ("fp64", "fp16") or self.program.compile is False:
            raise PolytrainError(
                "A TPU runs neither fp64, fp16 nor eager steps. Use fp32 or bf16, and leave compile out."
            )
        try:
            resolver = tf.distribute.cluster_resolver.TPUClusterResolver(
                tpu=self._name, **self._resolver_options
            )
            tf.config.experimental_connect_to_cluster(resolver)
            tf.tpu.experimental.initialize_tpu_system(resolver)
        except (ValueError, RuntimeError, ImportError, tf.errors.OpError) as error:
            cause = str(error).partition("\n")[0]
            raise PolytrainError(
                f"Cannot start the TPU {self._name!r}: {cause} Check its name and state."
            ) from error
        return self._use(tf.distribute.TPUStrategy(resolver))

    def train_step(self, batch: Batch, rates: Sequence[float], phase: str | None) -> None:
        for shards in batch.shards:
            if len({tree.signature(shard) for shard in shards}) > 1:
                raise PolytrainError(
                    f"A TPU's {self.local_replicas} cores need equal shares of a batch, and {batch.rows} rows give "
                    f"none. Make batch_size a multiple of {self.local_replicas * self.program.accumulate}."
                )
        super().train_step(batch, rates, phase)

    def _traced(self, function: Callable[[Any, Tree], Tree]) -> Traced:
        # The strategy compiles what it runs by itself.
        return Traced(function)

    def _on_replicas(
        self, function: Callable[[Tree, Any], Tree], arrays: Sequence[Tree], static: Sequence[Any]
    ) -> list[Tree]:
        """One program runs on all cores, and takes and gives only tensors."""
        forms = []

        def run_own(*tensors: tf.Tensor) -> list[tf.Tensor]:
            with precision.without_float64(), replica_count.hidden():
                results = function(tree.with_leaves(arrays[0], tensors), static[0])
            forms.append(results)
            return [tf.convert_to_tensor(leaf) for leaf in tree.leaves(results)]

        spread = [
            self.engine.experimental_distribute_values_from_function(
                lambda context, own=own: own[context.replica_id_in_sync_group]
            )
            for own in zip(*map(tree.leaves, arrays), strict=True)
        ]
        results = [self.engine.experimental_local_results(each) for each in self.engine.run(run_own, spread)]
        return [tree.with_leaves(forms[0], own) for own in zip(*results, strict=True)]

    def _forward_each(self, inputs: Sequence[Tree]) -> list[Tree]:
        """Pads rows and idle cores, and cuts them off before a loss or metric can see them."""
        if len({tuple(tuple(leaf.shape[1:]) for leaf in tree.leaves(own)) for own in inputs}) > 1:
            return [self._forward_each([own])[0] for own in inputs]
        rows = [tree.count_rows(own) for own in inputs]
        filled = [*inputs, *[inputs[0]] * (self.local_replicas - len(inputs))]
        padded = tree.map_leaves(lambda x: tf.gather(x, [row % x.shape[0] for row in range(max(rows))]), filled)
        outputs = super()._forward_each(padded)
        return [
            tree.map_leaves(lambda x, count=count: x[:count], own)
            for own, count in zip(outputs, rows, strict=False)
        ]

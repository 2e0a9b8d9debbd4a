"""TensorFlow's TPUStrategy."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from polytrain.data.loading.batch import Batch
from polytrain.errors import PolytrainError
from polytrain.step.options import Device
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain_tf import precision
from polytrain_tf.step import replica_count
from polytrain_tf.step.tracing import Function, Traced
from polytrain_tf.strategies.mirrored import DistributedReplicas
from polytrain_tf.strategies.single import SingleDevice


class TPU(SingleDevice):
    """Trains one replica on each core of a TPU. A short last batch is dropped, as all steps need one shape.

    Args:
        name: "local" on a TPU VM, or else the TPU's name or its `grpc://` address.
        **resolver_options: Keywords for `TPUClusterResolver`, such as `zone` and `project`.
    """

    static_shapes, undoes_steps = True, False
    # All cores run one program, so none can take a share of its own of a joined batch.
    splits_calls = False

    def __init__(self, name: str, **resolver_options: object) -> None:
        # Given no name, the resolver would search the environment and ask the cloud's metadata server.
        if not name or not isinstance(name, str):
            raise PolytrainError('Name the TPU: strategy="tpu:local" on a TPU VM, or else "tpu:NAME".')
        self._name, self._resolver_options = name, resolver_options

    def _join(self, device: Device) -> DistributedReplicas:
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
        self.engine = tf.distribute.TPUStrategy(resolver)
        return _Cores(self.program, self.engine, "TPU")

    def train_step(self, batch: Batch, rates: Sequence[float], phase: str | None) -> None:
        for shards in batch.shards:
            if len({tree.signature(shard) for shard in shards}) > 1:
                raise PolytrainError(
                    f"A TPU's {self.local_replicas} cores need equal shares of a batch, and {batch.rows} rows give "
                    f"none. Make batch_size a multiple of {self.local_replicas * self.program.accumulate}."
                )
        super().train_step(batch, rates, phase)


class _Cores(DistributedReplicas):
    static_shapes = True

    def traced(self, function: Function) -> Traced:
        # The engine compiles what it runs by itself.
        return Traced(function)

    def run(self, function: Function, static: Sequence[object], arrays: Sequence[Tree]) -> list[Tree]:
        """One program runs on all cores, and takes and gives only tensors."""
        forms, engine = [], self._engine

        def run_core(*tensors: tf.Tensor) -> list[tf.Tensor]:
            with precision.without_float64(), replica_count.hidden():
                results = function(static[0], tree.with_leaves(arrays[0], tensors))
            forms.append(results)
            return [tf.convert_to_tensor(leaf) for leaf in tree.leaves(results)]

        spread = [
            engine.experimental_distribute_values_from_function(
                lambda context, by_core=by_core: by_core[context.replica_id_in_sync_group]
            )
            for by_core in zip(*map(tree.leaves, arrays), strict=True)
        ]
        results = map(engine.experimental_local_results, engine.run(run_core, spread))
        return [tree.with_leaves(forms[0], leaves) for leaves in zip(*results, strict=True)]

    def map(self, function: Callable[[Tree], Tree], inputs: Sequence[Tree]) -> list[Tree]:
        """Pads rows and idle cores, and cuts them off before a loss or metric can see them."""
        if len({tuple(tuple(leaf.shape[1:]) for leaf in tree.leaves(batch)) for batch in inputs}) > 1:
            return [self.map(function, [batch])[0] for batch in inputs]
        rows = list(map(tree.count_rows, inputs))
        filled = [*inputs, *[inputs[0]] * (len(self.devices) - len(inputs))]
        padded = tree.map_leaves(lambda x: tf.gather(x, [row % x.shape[0] for row in range(max(rows))]), filled)
        return [
            tree.map_leaves(lambda x, count=count: x[:count], outputs)
            for outputs, count in zip(super().map(function, padded), rows, strict=False)
        ]

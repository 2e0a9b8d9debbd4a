"""Stands in for a TPU with logical CPUs, and raises wherever the real one is documented to."""

import tensorflow as tf
from tensorflow.python.distribute.values import PerReplica

CORES = 3
events = []
_computations = []


class Resolver:
    def __init__(self, tpu=None, **options):
        assert tpu, "without a name, the real resolver asks the cloud's metadata server"
        events.append(f"resolve {tpu}")


class Strategy(tf.distribute.MirroredStrategy):
    def __init__(self, resolver):
        assert isinstance(resolver, Resolver) and events[-1] == "initialize"
        events.append("strategy")
        # Two MirroredStrategies would give their collectives the same keys.
        super().__init__([f"CPU:{core}" for core in range(CORES)], tf.distribute.ReductionToOneDevice())

    def run(self, fn, args=(), kwargs=None, options=None):
        if tf.executing_eagerly():
            raise NotImplementedError("TPUStrategy.run must be inside a tf.function")
        for argument in args:
            shapes = {tuple(part.shape) for part in self.experimental_local_results(argument)}
            assert len(shapes) == 1 and None not in shapes.pop(), "all cores run one program, of static shapes"
        graph = tf.compat.v1.get_default_graph()
        before = len(graph.get_operations())
        results = super().run(fn, args, kwargs, options)
        outputs = [output for operation in graph.get_operations()[before:] for output in operation.outputs]
        assert not [output for output in outputs if output.dtype in (tf.float64, tf.string)], (
            "a TPU lacks this type"
        )
        return self._seal(graph, before, results)

    def _seal(self, graph, before, results):
        """What a TPU computes reaches the host's graph only as a result of `run`."""
        inside = graph.get_operations()[before:]
        copies = [
            PerReplica([tf.identity(part) for part in self.experimental_local_results(result)])
            for result in results
        ]
        # The constants and the variables' handles that a function captures are made at their first use.
        computed = (operation for operation in inside if operation.type not in ("Const", "Placeholder"))
        _computations.append((graph, set(computed), len(graph.get_operations())))
        return copies


def require_no_leak():
    assert _computations
    for graph, inside, end in _computations:
        used = [tensor for operation in graph.get_operations()[end:] for tensor in operation.inputs]
        leaked = [tensor.name for tensor in used if tensor.op in inside]
        assert not leaked, f"{leaked} left the TPU's computation, and are no results of run"


def install():
    parts = [tf.config.LogicalDeviceConfiguration()] * CORES
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
    tf.distribute.cluster_resolver.TPUClusterResolver = Resolver
    tf.config.experimental_connect_to_cluster = lambda resolver: events.append("connect")
    tf.tpu.experimental.initialize_tpu_system = lambda resolver: events.append("initialize")
    tf.distribute.TPUStrategy = Strategy

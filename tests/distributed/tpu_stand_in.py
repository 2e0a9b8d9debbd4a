"""Stands in for a TPU with logical CPUs, and raises wherever the real one is documented to."""

import tensorflow as tf

CORES = 3
events = []


class Resolver:
    def __init__(self, tpu=None, **options):
        assert tpu, "without a name, the real resolver asks the cloud's metadata server"
        events.append(f"resolve {tpu}")


class Strategy(tf.distribute.MirroredStrategy):
    def __init__(self, resolver):
        assert isinstance(resolver, Resolver) and events[-1] == "initialize"
        events.append("strategy")
        super().__init__([f"CPU:{core}" for core in range(CORES)])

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
        return results


def install():
    parts = [tf.config.LogicalDeviceConfiguration()] * CORES
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
    tf.distribute.cluster_resolver.TPUClusterResolver = Resolver
    tf.config.experimental_connect_to_cluster = lambda resolver: events.append("connect")
    tf.tpu.experimental.initialize_tpu_system = lambda resolver: events.append("initialize")
    tf.distribute.TPUStrategy = Strategy

from polytrain.data.indexed.plan import BatchPlan as BatchPlan  # MOVED
from polytrain.data.indexed.plan import ShardRows as Rows  # noqa: F401  # MOVED
from polytrain.data.loading.source import ReplicaLayout as Layout  # noqa: F401  # MOVED

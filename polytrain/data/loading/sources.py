from polytrain.data.indexed.source import PlannedSource as PlannedSource  # MOVED
from polytrain.data.loading.source import BatchSource as Source  # noqa: F401  # MOVED
from polytrain.data.loading.source import Reading as Reading  # MOVED
from polytrain.data.sources import open_source as open_source  # MOVED

"""Arrays and data sets, which polytrain itself orders, batches and splits among the replicas."""

"""The file tools. They run in a worker process that has the workload's rights and no more."""

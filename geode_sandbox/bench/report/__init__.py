"""Reports and comparisons. They read job folders, and nothing else."""

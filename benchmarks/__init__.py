"""What `scripts/benchmark` measures. Every figure is taken with gates and receipts on."""

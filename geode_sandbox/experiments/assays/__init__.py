"""What measures one arm."""

"""What proposes a candidate commit."""

"""What our servers and pages share: the guard, the look, and how a call is shown."""

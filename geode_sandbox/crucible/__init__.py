"""The experiment gate's rules: contract, evidence and decision. Nothing here does I/O."""

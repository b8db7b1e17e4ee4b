"""An agent imports this in the middle of a run, through a relative entry of sys.path."""

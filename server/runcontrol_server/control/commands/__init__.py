"""The commands that change a session. Each reads what the rules need, and lets them decide."""

"""Tells the operator's backend of each run that ends, as Standard Webhooks."""

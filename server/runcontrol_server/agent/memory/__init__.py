"""Long-term memory: JSON objects by namespace and key, which a tenant's sessions share."""
